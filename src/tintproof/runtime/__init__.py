"""Devices, keyed randomness, progress and safe writes."""
