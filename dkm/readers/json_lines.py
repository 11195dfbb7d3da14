"""JSON Lines, parsed once, a few megabytes at a time, into a temporary copy."""

import codecs
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.json

from dkm.errors import InputError
from dkm.readers.arrow_files import TemporaryTable
from dkm.readers.options import ReadOptions
from dkm.readers.rows import DenseSource
from dkm.storage.location import open_filesystem, redact

_BLOCK_BYTES = 2**22
_LONGEST_LINE = 2**26
_BARE_LIST = re.compile(rb"(?m)^[ \t]*(\[.*\])[ \t\r]*$")
_STARTS_BARE = re.compile(rb"\s*\[\s*[-\dNn]")


def open_json_lines(location: str, options: ReadOptions) -> DenseSource:
    copy, line = TemporaryTable(options), 1
    try:
        for block in _blocks(location, options.name):
            if not block.isspace():
                name = options.name if line == 1 else f"{options.name} (from line {line:,} on)"
                copy.append(_parse(block, line, options.name), name)
            line += block.count(b"\n")
    except (EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{options.name} is damaged: {error}") from None
    return copy.finish()


def _blocks(location: str, name: str) -> Iterator[bytes]:
    """Whole lines."""
    from fsspec.utils import infer_compression

    filesystem, path = open_filesystem(location)
    plain = redact(location).lower()
    codec = None if plain.endswith(".zst") else infer_compression(plain)
    with filesystem.open(path, "rb", compression=codec) as raw:
        file: Any = raw
        if plain.endswith(".zst"):  # fsspec needs another library for it
            file = io.BufferedReader(pa.CompressedInputStream(raw, "zstd"))
        rest = file.read(4).removeprefix(codecs.BOM_UTF8)
        if b"\0" in rest:
            raise InputError(f"{name} is not UTF-8 text.")
        while more := file.read(_BLOCK_BYTES):
            block, end, rest = (rest + more).rpartition(b"\n")
            if len(rest) > _LONGEST_LINE:
                raise InputError(f"{name} has a line of over 64 MB, so it is not JSON Lines.")
            if end:
                yield block + end
        if rest:
            yield rest


def _parse(block: bytes, line: int, name: str) -> pa.Table:
    if _STARTS_BARE.match(block):
        block = _BARE_LIST.sub(rb'{"features":\1}', block)
    try:
        part = _read(block)
        part.validate(full=True)  # some versions let bytes through that are not UTF-8
    except pa.ArrowInvalid:
        return _parse_slowly(block, line, name)
    # IDs stay as typed, though the parser takes some text for times.
    if times := [(f.name, pa.string()) for f in part.schema if pa.types.is_timestamp(f.type)]:
        return _read(block, pa.schema(times)).select(part.column_names)
    return part


def _read(block: bytes, known: pa.Schema | None = None) -> pa.Table:
    read = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1)
    parse = pyarrow.json.ParseOptions(explicit_schema=known)
    return pyarrow.json.read_json(pa.BufferReader(block), read, parse, pa.system_memory_pool())


def _parse_slowly(block: bytes, first: int, name: str) -> pa.Table:
    """Python's parser names the line at fault, and takes a key whose type varies."""
    records, problem = [], "it is no object"
    for line, text in enumerate(block.split(b"\n"), first):
        if not text.strip():
            continue
        try:
            record = json.loads(text.decode())
        except ValueError as error:
            record, problem = None, getattr(error, "msg", "it is not UTF-8 text")
        if not isinstance(record, dict):
            if line == 1 and (text.strip() == b"{" or text.lstrip().startswith(b"[")):
                raise InputError(
                    f"{name} is one JSON document, not JSON Lines. Write one record on each line."
                )
            raise InputError(f"Cannot read line {line:,} of {name} as JSON Lines: {problem}.")
        records.append(record)
    keys = dict.fromkeys(key for record in records for key in record)
    return pa.table({key: _column([record.get(key) for record in records]) for key in keys})


def _column(cells: list[Any]) -> pa.Array:
    """Values of mixed types become text."""
    try:
        return pa.array(cells)
    except (pa.ArrowException, OverflowError):
        return pa.array([c if c is None or isinstance(c, str) else json.dumps(c) for c in cells])
