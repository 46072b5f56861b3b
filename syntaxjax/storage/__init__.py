"""Paths, buckets, locks, output folders and stored results."""
