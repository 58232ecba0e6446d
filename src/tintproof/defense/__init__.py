"""Training from scratch, and hardening a trained model."""
