"""Running a trained model: batching, scoring and generation."""
