"""The HTTP client and reply decoding, shared by auth plugins and protocol adapters."""
