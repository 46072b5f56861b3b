"""The run folder: what it records, and when training may go on in it."""
