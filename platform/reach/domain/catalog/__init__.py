"""The catalog of principals, releases, tools, rules and lessons: its items, its in-memory state and its mutations."""
