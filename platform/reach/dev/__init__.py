"""The local stack: real Kafka, PostgreSQL and Redis, and the platform's workers, on one machine."""
