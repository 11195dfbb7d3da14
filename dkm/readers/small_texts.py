"""Small text files, parsed many at a time: working out a file's layout costs milliseconds."""

import codecs
import os
import re
from collections.abc import Iterator
from pathlib import Path

_PLAIN = re.compile(r"(?i)\.(csv|tsv|tab|txt|jsonl|ndjson)$")
_TOTAL = re.compile(rb"(?i)tota|sum|somme|gesamt")  # which is looked for in a file's last row only
_FEWEST = 50
_SMALL_BYTES, _RUN_BYTES = 2**17, 2**21


def runs(paths: list[str]) -> Iterator[list[str]]:
    """Consecutive small files of one format together, and each other file alone."""
    run: list[str] = []
    room, last = 0, None
    for path in paths:
        suffix = len(paths) >= _FEWEST and _PLAIN.search(path)
        size = os.path.getsize(path) if suffix and os.path.isfile(path) else _RUN_BYTES  # noqa: PTH113, PTH202
        kind = suffix[0] if suffix and size < _SMALL_BYTES else None
        if run and (kind is None or kind != last or size > room):
            yield run
            run = []
        room, last = (room if run else _RUN_BYTES) - size, kind
        run.append(path)
    yield run


def concatenated(paths: list[str]) -> tuple[bytes, list[int]] | None:
    """The text with any header once, and each file's rows if each other line is one.

    A parser finds fewer rows if there are titles, comments, blank lines or quoted line ends.
    """
    texts = [Path(p).read_bytes().removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n") for p in paths]
    texts = [text + b"\n" if text else b"" for text in texts]
    header, *others = {text[: text.index(b"\n") + 1] for text in texts if text} or {b""}
    # Lines of numbers may differ, but differing headers must not be taken for rows.
    if others and any(re.search(rb"^[^{]*?[A-DF-Za-df-z]", line) for line in (header, *others)):
        return None
    header = b"" if others or header.startswith(b"{") else header
    bodies = [text[len(header) :] for text in texts]
    if any(
        _TOTAL.search(body, body.rfind(b"\n", 0, -1) + 1) for body in bodies if body[:1] != b"{"
    ):
        return None
    text = header + b"".join(bodies)
    if text.count(b"\r") != text.count(b"\r\n"):
        return None
    return text, [body.count(b"\n") for body in bodies]
