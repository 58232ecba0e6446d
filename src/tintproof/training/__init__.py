"""Recipes, the training loop, and training from scratch."""
