"""`syntaxjax check` and `syntaxjax compile`: whether a machine computes rightly, and what fits."""
