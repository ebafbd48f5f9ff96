"""Rolls a restored PostgreSQL database forward from Kafka."""
