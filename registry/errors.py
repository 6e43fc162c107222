"""Refusals. The command line prints each as a short message and exits with status 2."""

from collections.abc import Iterable
from difflib import get_close_matches


class PlugformerError(Exception):
    """A mistake that the user can mend; the message says how."""


class ConfigError(PlugformerError):
    """A composition that is invalid, or an override that would do nothing."""


class InputError(PlugformerError):
    """Tokens, masks or files that a model or task cannot take."""


class BackendError(PlugformerError):
    """An attention request that the chosen backend cannot serve exactly."""


class CheckpointError(PlugformerError):
    """A checkpoint that is missing, damaged or needs something not installed."""


class PluginError(PlugformerError):
    """A plugin that breaks its contract."""


class PluginWarning(UserWarning):
    """A plugin that was left out, or a name that two packages claim."""


def suggest(word: object, choices: Iterable[str]) -> str:
    """The end of an error message: the choice nearest to `word`, or else all of them."""
    known = sorted(choices)
    if close := get_close_matches(str(word).lower(), known, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(known)}." if known else "There are none."


def brief(quoted: object, width: int = 300) -> str:
    """A value or another library's error for an error message: on one line, and cut if it is long."""
    text = " ".join(str(quoted).split())
    return text if len(text) <= width else f"{text[: width - 3]}..."
