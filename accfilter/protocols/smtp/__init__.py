"""The SMTP proxy (RFC 5321) and the client that it relays with."""
