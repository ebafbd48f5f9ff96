"""The web console: server-rendered pages that call the same functions as the HTTP API."""
