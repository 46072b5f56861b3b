"""Probes of a T5 that STEP has trained."""
