"""BERT and RoBERTa, masking, and their tasks."""
