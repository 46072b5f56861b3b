"""Readers of the data that models are tested on: minimal pairs, labelled rows and benchmarks."""
