"""Readers of users' files: text and treebanks, on disk, in memory or in TFDS."""
