"""The ONNX text encoder, its export from a sentence-transformers model, and its vector cache."""
