"""Evaluates and fine-tunes the routing model."""
