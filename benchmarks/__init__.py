"""Speed beside PyTorch. docs/speed.md has the command and the current table."""
