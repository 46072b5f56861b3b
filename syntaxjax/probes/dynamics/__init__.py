"""Probes of how training proceeds."""
