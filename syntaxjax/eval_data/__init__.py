"""Readers of the data that models are tested on.

`minimal_pairs`, `labelled` and `source_target` read the three kinds of rows, all through `tables`.
A benchmark that has a layout of its own has a file of its own.
"""
