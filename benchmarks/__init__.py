"""The benchmark harness. `python -m benchmarks --help` shows its options."""
