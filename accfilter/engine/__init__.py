"""The live decision, the same for every protocol. It does no I/O; an observer hears its events."""
