"""From the results of runs to a page.

`arms` measures the runs, `tidy` puts their numbers in one table, and `summary` tests the
differences in it. `page` joins the `answer`, `notes`, `tables`, `figures` and `methods` that are
made from those.
"""
