"""Settings: defined once in `settings`, and read from flags, variables and YAML by `loading`."""
