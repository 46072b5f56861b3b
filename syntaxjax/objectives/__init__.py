"""One file for each objective: what is predicted, and how a sentence is scored."""
