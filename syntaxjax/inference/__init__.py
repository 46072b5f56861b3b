"""Running a trained model: its inputs, batching, scoring, hidden states and generation."""
