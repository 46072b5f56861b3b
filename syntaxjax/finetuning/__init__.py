"""Fine-tuning on classification and sequence tasks, over several seeds."""
