"""Which probes run on which data, and the one store of their results.

A `request` names probes and data, a `measurement` runs one probe, and the `store` keeps its result.
`final` asks the store for what a report needs, as `track` and `compare` do for their commands.
"""
