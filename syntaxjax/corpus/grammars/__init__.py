"""Generated testbeds, whose training text fits both a linear and a hierarchical rule."""
