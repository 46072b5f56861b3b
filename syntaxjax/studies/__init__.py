"""Whole jobs, put together from training and probes."""
