"""Reading and writing the folders that transformers loads, without PyTorch."""
