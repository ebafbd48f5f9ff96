"""Users' backend tokens in PostgreSQL. Each is encrypted to its connector's key, which the platform lacks."""
