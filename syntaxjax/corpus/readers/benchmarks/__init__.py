"""Readers of benchmarks that are not minimal pairs."""
