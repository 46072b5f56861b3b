"""GPT-2 and its task."""
