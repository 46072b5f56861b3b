"""Probes of hidden states."""
