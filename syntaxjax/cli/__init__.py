"""The commands: flags in, one library call, output.

A command is a function that fills its parser, and its docstring is its summary in `--help`. Only
the command that is run is called, so import JAX, and what needs it, inside functions.
"""
