"""Adapters for agent frameworks. Each needs the extra of its name, and translates to and from `core`."""
