"""Shipped configs. Each file has `get_config(variant)`."""
