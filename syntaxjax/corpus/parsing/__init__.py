"""Tags and trees from spaCy, and training a spaCy pipeline."""
