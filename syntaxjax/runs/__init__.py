"""From a config to a trained run, and from a run or Hugging Face to a model and back."""
