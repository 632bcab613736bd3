"""A folder of the user's text files."""

from __future__ import annotations

import warnings
from collections import Counter
from pathlib import Path

from chunkreuse.errors import InputError
from chunkreuse.files import format_suffix, read_text

SUFFIXES = (".txt", ".md")


def read_documents(path: str, pattern: str | None = None, besides: str | None = None) -> list[str]:
    """The text of each file at any depth, in order of name. Hidden ones, and `besides`, are left out."""
    root = Path(path).expanduser()
    if not root.is_dir():
        raise InputError(f"{path}: not a folder (task.path)")
    shown = [
        file
        for file in sorted(root.rglob("*"))
        if file.is_file()
        and not any(part.startswith(".") for part in file.relative_to(root).parts)
        and not (besides and file.samefile(Path(besides).expanduser()))
    ]
    if pattern is None:
        files = [file for file in shown if format_suffix(file) in SUFFIXES]
        others = Counter(format_suffix(file) or "with no suffix" for file in set(shown).difference(files))
        if files and others:
            counts = ", ".join(f"{count} {suffix}" for suffix, count in sorted(others.items()))
            warnings.warn(f"{path}: only {' and '.join(SUFFIXES)} files are read, not {counts}", stacklevel=1)
    else:
        files = [file for file in shown if file.match(pattern)]
    if not files:
        raise InputError(f"{path}: holds no {pattern or ' or '.join(SUFFIXES)} file")
    if not (texts := [text for text in map(read_text, files) if text.strip()]):
        raise InputError(f"{path}: its files hold no text")
    return texts
