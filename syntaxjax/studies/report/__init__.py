"""A page of differences, figures and tables, from any runs."""
