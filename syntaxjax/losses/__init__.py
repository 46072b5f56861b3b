"""The syntactic losses and their schedules: arrays in, arrays out."""
