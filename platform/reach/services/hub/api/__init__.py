"""The HTTP API, with one module for each resource.

An endpoint's OpenAPI operation id derives from its route's `name`, which defaults to the function's name. Generated
clients depend on those ids, so a renamed function keeps its old name in `name`.
"""
