"""Puts models, data and attacks together: the judging loop, and writing attacked images."""
