"""Readers, annotation, tokenizers, alignment, the dataset on disk and packing."""
