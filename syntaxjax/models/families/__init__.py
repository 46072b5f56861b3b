"""One file for each family: its architecture, its network and its Hugging Face names."""
