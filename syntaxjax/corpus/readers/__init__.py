"""Readers of users' files: text, treebanks, minimal pairs and labelled rows."""
