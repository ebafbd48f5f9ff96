"""Detects that PostgreSQL has lost commits, as after a restore from a backup."""
