"""From a config to its components, and on to the trainer."""
