"""The one trainer. It knows tasks, and no model."""
