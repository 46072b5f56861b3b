"""Train language models with syntax, and see what changed inside them.

`__init__.pyi` lists the whole public API. Each name is imported when it is first used.
"""

import lazy_loader

__version__ = "0.2.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
