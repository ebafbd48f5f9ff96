"""Kafka clients: the consume loop, the publisher, the topic reader, the intent client and administration."""
