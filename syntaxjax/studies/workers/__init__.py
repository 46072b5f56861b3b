"""The processes and machines that do a study's jobs."""
