"""Stores the catalog in PostgreSQL, and replicates it to every process through Kafka."""
