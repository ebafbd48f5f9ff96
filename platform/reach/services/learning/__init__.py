"""Reads recorded calls, and commits the lessons that are derived from them to the catalog."""
