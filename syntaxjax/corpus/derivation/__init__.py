"""A dataset from a dataset: filtered, cut down to a size, or with its words in another order."""
