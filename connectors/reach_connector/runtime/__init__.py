"""The worker process that runs a connector: Kafka consumption, limits, claims, retries and health."""
