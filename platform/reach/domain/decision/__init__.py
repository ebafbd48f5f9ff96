"""The decision function, which maps an intent and the catalog to a verdict."""
