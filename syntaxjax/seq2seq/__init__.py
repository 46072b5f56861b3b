"""T5, and STEP (Lindemann et al., 2024): pre-training it on syntactic transformations."""
