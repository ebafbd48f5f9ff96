"""Derives lessons from calls and feedback, and decides which of them the catalog retains."""
