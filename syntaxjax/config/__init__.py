"""Config keys, their loading and checking, and the components that a user names."""
