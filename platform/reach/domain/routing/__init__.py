"""Ranks tools for a text. The encoder is injected, so this package loads no model."""
