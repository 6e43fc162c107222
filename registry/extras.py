"""Libraries that are installed as extras, and loaded only when they are needed."""

from importlib import import_module
from typing import Any

from plugformer.registry.errors import ConfigError


def require(module: str, extra: str, user: str) -> Any:
    """Import `module`, or say that `user`, such as "data=parquet", needs that extra installed."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"{user} needs {error.name or module}. Install it: pip install 'plugformer[{extra}]'"
        ) from None
