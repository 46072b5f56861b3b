"""What the probes share: reading text, batching, scoring and results."""
