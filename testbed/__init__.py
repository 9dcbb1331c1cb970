"""Real servers, started privately on loopback, for the tests and the benchmarks."""

from pathlib import Path

ROOT = Path(__file__).parent.parent
