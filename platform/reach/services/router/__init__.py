"""The router: verifies each intent, decides it, and emits an invocation, a command or a rejection."""
