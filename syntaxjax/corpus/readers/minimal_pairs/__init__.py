"""The parts of the reader of minimal pairs."""
