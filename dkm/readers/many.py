"""Open many files of one kind as one input: as further rows, or side by side as features."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain, groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from dkm.boxes import whole
from dkm.errors import EmptyError, InputError
from dkm.files import Files
from dkm.readers import small_texts
from dkm.readers.coordinates import JoinedCoordinates, Layout
from dkm.readers.joined import JoinedKept, JoinedSource, Parts, Pickles
from dkm.readers.options import ReadOptions, can_match_by, listing, spelled_as
from dkm.readers.rows import ArraySource
from dkm.readers.spill import TemporaryFolder
from dkm.source import InputDescription
from dkm.storage.location import is_url, redact

# Opens one file.
Opener = Callable[[str, ReadOptions], ArraySource]

_REQUESTS = 16  # at once, to an object store
_CHUNK_BYTES = 2**20  # smaller files and chunks are read together
_MOST_NOTES = 20
_NOT_STACKED = (
    "The files lie on one grid, and are read as further rows of one feature. To make them the "
    "bands of one image, use --stack."
)


@dataclass(frozen=True)
class File:
    path: str
    name: str  # for messages
    source: ArraySource


def _opened(opener: Opener, options: ReadOptions, path: str, name: str = "") -> File | None:
    name = name or (redact(path) if "://" in path else path)
    try:
        return File(path, name, opener(path, replace(options, name=name, one_of_many=True)))
    except EmptyError:
        return None


def each_file(paths: list[str], opener: Opener, options: ReadOptions) -> Iterator[File | None]:
    """The files in order, a few at a time, with None for one that has no rows."""
    opened = partial(_opened, opener, options)
    if not is_url(paths[0]):
        yield from map(opened, paths)
        return
    with ThreadPoolExecutor(_REQUESTS) as pool:
        for start in range(0, len(paths), 4 * _REQUESTS):
            yield from pool.map(opened, paths[start : start + 4 * _REQUESTS])


def _each_run(
    paths: list[str], opener: Opener, options: ReadOptions
) -> Iterator[tuple[File | None, list[tuple[int, ...]]]]:
    """As `each_file`, with the shapes of the files that each stands for."""
    for is_alone, some in groupby(small_texts.runs(paths), lambda run: len(run) == 1):
        for run in [list(chain(*some))] if is_alone else some:
            if not is_alone and (joint := small_texts.concatenated(run)):
                with closing(TemporaryFolder(options.temporary)) as folder:
                    text, counts = joint
                    (path := folder.path / Path(run[0]).name).write_bytes(text)
                    # If this fails, one file at a time says which is at fault.
                    file = None
                    with suppress(InputError):
                        file = _opened(opener, options, str(path), run[0])
                    if file and file.source.n_rows == sum(counts):
                        yield file, [(count,) for count in counts]
                        continue
            for file in each_file(run, opener, options):
                yield file, [file.source.shape if file else (0,)]


def join_rows(
    paths: list[str], opener: Opener, options: ReadOptions, features: tuple[str, ...] | None = None
) -> ArraySource:
    """`features` are those to take from the first file, if not its default ones."""
    joining = _Joining(options)
    for file, shapes in _each_run(paths, opener, options):
        joining.shapes += shapes
        if file and joining.first:
            if more := _with_left_out(joining.first.source, file.source):
                return join_rows(paths, opener, options, more)
            joining.add(_like(joining.first, file, opener, options))
        elif file:
            joining.add(_reopened(file, features, opener, options) if features else file)
    source = joining.finish()
    if len(source.parts.starts) == 1 and len(source.shape) > 1 and not is_url(paths[0]):
        assert joining.first is not None  # a raster was opened without its coordinates
        source.description = opener(joining.first.path, options).description
    shapes, descriptions = joining.shapes, joining.coordinates.descriptions
    parts = np.cumsum([len(shape) > 1 for shape in shapes]) - 1

    def describe(n: int) -> InputDescription:
        return descriptions[parts[n]] if len(shapes[n]) > 1 else InputDescription()

    shown = [redact(path) if "://" in path else path for path in paths]
    grids = joining.grids_digest.hexdigest()
    files = Files(shown, shapes, source.shape, source.parts.axis, describe, grids)
    source.description = replace(source.description, files=files)
    return source


def _with_left_out(first: ArraySource, later: ArraySource) -> tuple[str, ...] | None:
    """A later file's features, if they are the first's and some that it left out, such as gaps."""
    names, own = first.feature_names, later.feature_names
    if not (names and own and len(own) > len(names)):
        return None
    known = (*names, *first.description.left_out)
    return None if _lacking(names, own) or _lacking(own, known) else own


def _reopened(file: File, features: tuple[str, ...], opener: Opener, options: ReadOptions) -> File:
    again = replace(options, name=file.name, one_of_many=True, features=features)
    return replace(file, source=opener(file.path, again))


def _like(first: File, file: File, opener: Opener, options: ReadOptions) -> File:
    """The file with the first one's features, in their order."""
    names, own = first.source.feature_names, file.source.feature_names
    is_field = first.source.description.field is not None
    if is_field and options.settings.match == "position":  # as for images of different places
        own = names
    if names != own and names and own and can_match_by(names) and can_match_by(own):
        own = spelled_as(names, own)
        extra, absent = _lacking(own, names), _lacking(names, own)
        # A column of gaps alone, or of a few rows that look like IDs, is left out by default.
        absent = _lacking(absent, file.source.description.left_out)
        if extra or absent:
            found = [f"{verb} {listing(x)}" for verb, x in (("lacks", absent), ("has", extra)) if x]
            advice = "Choose the features with --columns or --exclude."
            if is_field:
                advice = "To take the cells of different grids in order, use --match position."
            raise InputError(
                f"{file.name} {' and '.join(found)} as features, unlike {first.name}. {advice}"
            )
        file = _reopened(file, names, opener, options)
    ours, theirs = first.source, file.source
    if theirs.n_features != ours.n_features:
        raise InputError(
            f"{file.name} has {theirs.n_features:,} features, but {first.name} has "
            f"{ours.n_features:,}."
        )
    if len(theirs.shape) != len(ours.shape):
        raise InputError(
            f"{file.name} has {len(theirs.shape) + 1} dimensions, but {first.name} has "
            f"{len(ours.shape) + 1}."
        )
    if theirs.weighted != ours.weighted:
        lacking = first if theirs.weighted else file
        raise InputError(f"{lacking.name} lacks the weights {options.settings.weights!r}.")
    ids = [each.description.id_name for each in (ours, theirs)]
    if options.settings.id_column and ids.count(None) == 1:
        lacking = file if ids[0] else first
        raise InputError(f"{lacking.name} lacks the IDs {options.settings.id_column!r}.")
    return file


def compare_variables(first: File, file: File) -> list[str]:
    """Refuse another variable, which the features' names do not show. Returns notes on units."""
    ours, theirs = (each.source.description.variables for each in (first, file))
    if len(ours) == len(theirs) == 1 and ours.keys() != theirs.keys():
        (name,), (other,) = ours, theirs
        raise InputError(
            f"{file.name} holds {other!r}, but {first.name} holds {name!r}. To take both as "
            "features, use --stack. If they are one quantity, give each file's path with its "
            f"variable, as in {first.name}/{name}."
        )
    return [
        f"Some files have {name!r} in {units!r}, and some in {other!r}. dkm does not convert units."
        for name, units in ours.items()
        if units and (other := theirs.get(name) or units) != units
    ]


def _lacking(names: tuple[str, ...], among: tuple[str, ...]) -> tuple[str, ...]:
    known = set(among)
    return tuple(name for name in names if name not in known)


class _Joining:
    """What is kept of each file as it goes by."""

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self.first: File | None = None
        self.objects, self.coordinates = Pickles(options), JoinedCoordinates(options)
        self.shapes: list[tuple[int, ...]] = []
        self.part_shapes: list[tuple[int, ...]] = []  # of those with rows, or of runs of them
        self.grids: dict[Layout, str] = {}  # with the first file that has it
        self.grid_counts: Counter[Layout] = Counter()
        self.grids_digest = hashlib.sha256()
        self.times: set[str | None] = set()
        self.types: set[tuple[np.dtype, int | None]] = set()  # with the value that marks nodata
        self.notes: dict[str, None] = {}
        self.left_out: dict[str, None] = {}
        self.kept: dict[str, dict[Any, None]] = {}  # the types of each
        self.edges = [0]  # of the chunks, if the files lie in one dimension
        self.n_rows, self.bytes, self.is_chunked, self.declares_nodata = 0, 0.0, False, False
        self.sparse = False  # if any file is. Then `bytes` counts, with room to convert the others.

    def add(self, file: File) -> None:
        self.part_shapes.append(file.source.shape)
        self.first, source = self.first or file, file.source
        self.notes |= dict.fromkeys(compare_variables(self.first, file))
        if len(source.shape) > 1:
            grid, time = Layout.of(source).apart_from_time()
            self.grids.setdefault(grid, file.name)
            self.grid_counts[grid] += 1
            self.times.add(time)
            self.grids_digest.update(repr((grid, time)).encode())
        self.types.add((source.dtype, source.nodata_value))
        self.declares_nodata |= source.declares_nodata
        if len(self.notes) < _MOST_NOTES:
            self.notes |= dict.fromkeys(ArraySource.notes(source))
        self.left_out |= dict.fromkeys(source.description.left_out)
        for name, column in source.kept.items():
            self.kept.setdefault(name, {})[column.type] = None
        self._add_chunks(source)
        self.coordinates.add(source.description)
        self.objects.append(source.restrict(whole(source.shape)))

    def _add_chunks(self, source: ArraySource) -> None:
        least = max(1, int(_CHUNK_BYTES / max(1, source.row_bytes)))
        self.is_chunked |= source.chunks is not None
        for stop in _chunk_ends(source, least, self.options):
            if len(self.edges) > 1 and self.n_rows + stop - self.edges[-2] <= least:
                self.edges.pop()
            self.edges.append(self.n_rows + stop)
        self.n_rows += source.n_rows
        size = source.row_bytes - 8 * source.weighted
        self.bytes += source.n_rows * (size if source.sparse else 2 * size + 16 * source.n_features)
        self.sparse |= source.sparse

    def finish(self) -> JoinedSource:
        if self.first is None:
            raise EmptyError(
                f"None of the {len(self.shapes):,} files of {self.options.name} has rows."
            )
        first, shapes = self.first.source, self.part_shapes
        axis = self._joining_axis(len(shapes))
        sizes = [math.prod(shape) if axis is None else shape[axis] for shape in shapes]
        *starts, length = accumulate(sizes, initial=0)
        shape = (
            (length,) if axis is None else (*first.shape[:axis], length, *first.shape[axis + 1 :])
        )
        dtype = np.result_type(*(dtype for dtype, _ in self.types))
        row_bytes = self.bytes / self.n_rows if self.sparse else first.n_features * dtype.itemsize
        source = JoinedSource(Parts(self.objects.finish(), starts, axis or 0), shape, row_bytes)
        source.dtype, source.nodata_value = (
            dtype,
            first.nodata_value if len(self.types) == 1 else None,
        )
        for name in ("n_features", "feature_names", "weighted", "library_bytes"):
            setattr(source, name, getattr(first, name))
        source.sparse = self.sparse
        is_one_place = axis is None and len(self.grids) == 1 and next(iter(self.grids)).digests
        if is_one_place and first.n_features == 1:
            self.notes[_NOT_STACKED] = None
        source.declares_nodata, source.known_notes = self.declares_nodata, tuple(self.notes)
        if len(shape) > 1:
            unit = first.chunks and map(max, first.chunks)
            source.chunks = unit and tuple(map(_regular, shape, unit))  # type: ignore[assignment]
        else:
            sizes = [stop - start for start, stop in pairwise(self.edges)]
            source.chunks = (tuple(sizes),) if self.is_chunked else None
        described = self.coordinates.finish(starts, length, axis)
        source.description = replace(
            described,
            left_out=tuple(self.left_out),
            field=first.description.field,
            calendar=first.description.calendar,
            annotations=first.description.annotations,
        )
        source.kept = {
            n: JoinedKept(source.parts, n, list(types)) for n, types in self.kept.items()
        }
        source.owned = (self.coordinates.descriptions,)
        return source

    def _joining_axis(self, count: int) -> int | None:
        """None for files that share no grid, whose rows then lie in one dimension."""
        if count == 1 or not self.grids:
            return 0
        (usual, most), *others = self.grid_counts.most_common()
        if not others:
            return usual.time_axis if len(self.times) > 1 or self.times == {""} else None
        # Tiles have the same times, or each grid is one of many.
        if len(self.times) > 1 and (2 * most > count or count == 2):
            usual.check(
                others[0][0], self.grids[usual], self.grids[others[0][0]], "join along time"
            )
        return None


def _regular(size: int, step: int) -> tuple[int, ...]:
    return (step,) * (size // step) + (size % step,) * bool(size % step)


def _chunk_ends(source: ArraySource, least: int, options: ReadOptions) -> Iterator[int]:
    """Where runs of whole chunks end among a file's rows. In a tile, a run spans its width."""
    n, chunks = source.n_rows, source.chunks
    sizes = _regular(n, least)
    if chunks and n > least:
        axis = next((a for a, each in enumerate(chunks) if max(each) > 1), len(chunks) - 1)
        inner = math.prod(source.shape[axis + 1 :])
        sizes = tuple(size * inner for size in chunks[axis]) * math.prod(source.shape[:axis])
        if inner > 1 and not options.fits_in_block(int(max(sizes) * source.row_bytes)):
            step = max(1, int(2 * options.buffer_bytes / source.row_bytes))  # decoded repeatedly
            sizes = tuple(part for size in sizes for part in _regular(size, step))
    return accumulate(sizes)
