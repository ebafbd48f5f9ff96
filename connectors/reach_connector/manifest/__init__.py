"""Connectors declared in a manifest, and the protocol adapters that run them."""
