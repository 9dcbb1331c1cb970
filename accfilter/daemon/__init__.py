"""The running filter. Workers serve the listeners; one supervisor holds all that must be shared."""
