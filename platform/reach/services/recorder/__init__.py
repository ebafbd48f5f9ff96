"""The recorder process: copies Kafka records into PostgreSQL, and times out unanswered calls."""
