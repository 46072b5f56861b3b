"""Which probes run on which data, and the one store of their results."""
