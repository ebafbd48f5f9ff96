"""The call history in PostgreSQL: events, call summaries, traces and statistics."""
