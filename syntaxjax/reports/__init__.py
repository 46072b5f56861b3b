"""From the results of runs to statistics, figures, tables and a page."""
