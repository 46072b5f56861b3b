"""From the results of runs to a page.

`arms` measures the runs, `measures` puts their numbers in a tidy table, and `summary` tests the
differences in it. `page` joins the `tables`, `figures` and `methods` that are made from those.
"""
