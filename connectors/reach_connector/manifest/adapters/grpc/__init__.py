"""The gRPC adapter. It needs the `grpc` extra."""
