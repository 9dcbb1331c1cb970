"""Each module with a `main` is one benchmark: `python -m benchmarks.NAME --help`."""
