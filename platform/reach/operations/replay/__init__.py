"""Reads past calls to compare decisions, export them or rebuild the history. Nothing here invokes a tool."""
