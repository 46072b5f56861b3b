"""What a probe draws its figures and tables for a report with."""
