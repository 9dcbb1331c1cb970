"""Postfix's policy delegation protocol, which shows us the envelope but no content."""
