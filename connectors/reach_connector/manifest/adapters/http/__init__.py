"""The HTTP adapter, and the base class of the other adapters that use HTTP."""
