"""Fixing a trained model: split, train, choose, check."""
