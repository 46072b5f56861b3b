"""`syntaxjax check`: whether this machine's devices compute what a CPU computes."""
