"""One file for each loss: its function of arrays, and its component."""
