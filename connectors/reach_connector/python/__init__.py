"""Connectors written in Python, as functions or as a class."""
