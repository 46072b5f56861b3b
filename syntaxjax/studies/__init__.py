"""Studies: designs, running their arms and seeds, workers and the demo."""
