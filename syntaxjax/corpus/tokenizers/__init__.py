"""Loading and training tokenizers, and aligning their pieces with words."""
