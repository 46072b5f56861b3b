"""Who does a study's runs: this process, several on this machine, or a Dask cluster."""
