"""The implementation of `reach connector new`, `lint` and `test`, which need no running platform."""
