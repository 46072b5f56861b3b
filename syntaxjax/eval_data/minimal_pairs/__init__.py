"""Reading minimal pairs, in the layouts of the published suites and of users' own files."""
