"""Development tools for connector authors: scaffolding, linting, importing and conformance checks."""
