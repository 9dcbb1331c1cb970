"""DNS look-ups and sender authentication. Only `signals` and `recorded` load without a resolver."""
