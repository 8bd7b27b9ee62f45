"""Benchmarks against baselines from the same run. Internal; use `rooftop bench`."""
