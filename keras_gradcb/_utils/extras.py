"""Imports of optional dependencies."""

import importlib
from types import ModuleType


def require(module_name: str) -> ModuleType:
    """Imports a module of the `plot` extra, or says how to install it."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        package = module_name.partition(".")[0]
        raise ImportError(
            f"Drawing needs {package}, which is part of keras_gradcb's `plot` extra. "
            f'Run `pip install {package}`, or `pip install ".[plot]"` in a clone of keras-gradcb.'
        ) from error
