"""Activation probes that watch Inspect AI agents token by token.

The public names are listed in `__init__.pyi`. Each loads on first use, since Inspect imports this package on
every eval, whatever the model.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
