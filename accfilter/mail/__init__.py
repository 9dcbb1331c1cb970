"""A mail transaction, and reading one from the wire or from disk."""
