"""Attention and blocks that the model families share."""
