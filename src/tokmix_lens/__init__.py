"""Find a concept as a few readable tokens, and steer a language model with it.

The public names are listed in `__init__.pyi`. Each is imported on first use, so importing the
package loads no model library.
"""

from importlib import import_module
from typing import Any

import lazy_loader

_import_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    if name == "__version__":  # Reading it takes longer than the rest of the import.
        return import_module("importlib.metadata").version("tokmix-lens")
    return _import_name(name)
