"""Items for patching: pairs of prompts that call for different next words."""
