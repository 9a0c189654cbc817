"""LLM agent pipelines that expect to fail.

The names are listed in `dalsegno.api`. They load on first use, because pytest imports this package at every
start to reach the plugin.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dalsegno.api import *  # noqa: F403
else:

    def __getattr__(name):
        if name == "__all__" or not name.startswith("_"):
            api = import_module("dalsegno.api")
            if name == "__all__" or name in api.__all__:
                return getattr(api, name)
        raise AttributeError(f"module 'dalsegno' has no attribute {name!r}")

    def __dir__():
        return __getattr__("__all__")
