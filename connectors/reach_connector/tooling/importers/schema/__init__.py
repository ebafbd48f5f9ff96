"""JSON Schema conversion, `$ref` resolution and bundling, shared by the importers."""
