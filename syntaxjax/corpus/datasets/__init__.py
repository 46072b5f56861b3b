"""The prepared dataset on disk: making it, and reading it."""
