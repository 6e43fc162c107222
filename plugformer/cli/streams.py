"""The encoding of standard input and output."""

import codecs
import sys
from io import TextIOWrapper


def use_utf8() -> None:
    """Pipes and redirected files hold UTF-8, as all our files do. Windows gives them a code page such as cp1252.

    A terminal keeps its own encoding, and shows an escape for a character that it lacks.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, TextIOWrapper) and not _is_utf8(stream):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
    if isinstance(sys.stdin, TextIOWrapper) and not _is_utf8(sys.stdin) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")  # PowerShell may send a byte order mark


def _is_utf8(stream: TextIOWrapper) -> bool:
    return codecs.lookup(stream.encoding).name in ("utf-8", "utf-8-sig")
