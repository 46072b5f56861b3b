"""Attention, blocks and stacks that all families share."""
