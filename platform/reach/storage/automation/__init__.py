"""The state of schedules and triggers in PostgreSQL."""
