"""Files on one grid, side by side as features: bands, or the steps of a time axis."""

import pickle
import re
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np

from dkm.boxes import Box
from dkm.errors import EmptyError, InputError
from dkm.files import distinct_stems, short_names
from dkm.readers.arrays import Array
from dkm.readers.coordinates import Layout, is_time
from dkm.readers.joined import Packer
from dkm.readers.many import File, Opener, compare_variables, each_file
from dkm.readers.options import DATE, ReadOptions, listing
from dkm.readers.rows import ColumnGroup, DenseSource
from dkm.source import Column, Field
from dkm.storage.location import is_url, redact

_MOST_OPEN = 16  # files, in each thread
_CELL = re.compile(r"[^:=\s]+=")


class _Reopened(Array):
    """An array that is open only while it is read."""

    def __init__(self, array: Array) -> None:
        packer = Packer()
        self.packed, self.folders, self.known_notes = (
            packer.pack(array),
            packer.folders,
            array.notes(),
        )
        for name in ("shape", "dtype", "starts", "masked", "library_bytes"):
            setattr(self, name, getattr(array, name))

    def read(self, box: Box) -> np.ndarray:
        with closing(pickle.loads(self.packed)) as array:
            return array.read(box)

    def notes(self) -> list[str]:
        return self.known_notes

    def close(self) -> None:
        for folder in self.folders:
            folder.close()


def stack_bands(paths: list[str], opener: Opener, options: ReadOptions) -> DenseSource:
    """A band is named after its file, unless the files give their bands names of their own."""
    settings = replace(options.settings, columns=None, exclude=None)
    bare = replace(options, settings=settings, features=None, as_band=True)
    source, own = _side_by_side(paths, opener, bare, "be stacked")
    names = [name for each in own if each for name in each]
    if len(set(names)) < source.n_features or any(map(str.isdecimal, names)):
        stems = distinct_stems(short_names(list(map(redact, paths))))
        names = [
            stem if len(each) == 1 else f"{stem}:{name}"
            for stem, each in zip(stems, own, strict=True)
            for name in each
        ]
    source.feature_names = tuple(names)
    return _chosen(source, options)


def joins_in_time(paths: list[str], opener: Opener, options: ReadOptions) -> bool:
    """Whether the features are steps in time, and the files hold different ones."""
    with suppress(InputError):  # which is raised again when the files are joined as rows
        found = []
        for order in (paths, paths[::-1]):
            file = next(
                filter(None, (next(each_file([p], opener, _undated(options))) for p in order)), None
            )
            names = (file and file.source.feature_names) or ("",)
            if not (is_time(options.settings.feature_dim) or any(map(DATE.search, names))):
                return False
            found.append(names)
        return found[0] != found[1]
    return False


def stack_times(paths: list[str], opener: Opener, options: ReadOptions) -> DenseSource:
    """The features of one file that held all the times: each variable's steps lie together."""
    source, own = _side_by_side(paths, opener, _undated(options), "join along time")
    names = [name for each in own for name in each]
    variables = [list(dict.fromkeys(map(_variable, each))) for each in own]
    seen: dict[str, str] = {}
    for path, each, held in zip(paths, own, variables, strict=True):
        if each and set(held) != set(usual := next(filter(None, variables))):
            raise InputError(
                f"{redact(path)} has {listing(held)}, but others have {listing(usual)}."
            )
        for name in each:
            # A variable with no time axis is in every file, and counts once.
            if seen.setdefault(name, path) != path and name != _variable(name):
                raise InputError(f"{redact(seen[name])} and {redact(path)} both hold {name!r}.")
    source.feature_names = tuple(names)
    places = {name: n for n, name in reversed(list(enumerate(names)))}
    order = next(filter(None, variables))
    source.select([places[name] for name in sorted(seen, key=lambda n: order.index(_variable(n)))])
    source.description = replace(source.description, left_out=_left_out(source, seen))
    columns = options.settings.columns
    dated = columns if columns and _are_steps(columns) else None
    return _chosen(source, replace(options, settings=replace(options.settings, columns=dated)))


def _left_out(source: DenseSource, features: dict[str, str]) -> tuple[str, ...]:
    return tuple(name for name in source.description.left_out if name not in features)


def _is_step(name: str) -> bool:
    """Or a cell of a field, such as `time=2024-06-01 band=2`."""
    return name.isdecimal() or bool(DATE.match(name) or _CELL.match(name))


def _are_steps(names: tuple[str, ...]) -> bool:
    return all(map(_is_step, names))


def _variable(feature: str) -> str:
    """`ndvi` of `ndvi:2024-06-01`. A bare step has none."""
    return "" if _is_step(feature) else feature.partition(":")[0]


def _undated(options: ReadOptions) -> ReadOptions:
    """To open a file for all the steps that it has, of the variables that are asked for."""
    settings = options.settings
    columns = settings.columns
    if columns is None and options.features:
        columns = tuple(dict.fromkeys(filter(None, map(_variable, options.features))))
    exclude = tuple(name for name in settings.exclude or () if name == _variable(name))
    columns = columns if columns and not _are_steps(columns) else None
    settings = replace(settings, columns=columns, exclude=exclude or None)
    return replace(options, settings=settings, features=None)


def _chosen(source: DenseSource, options: ReadOptions) -> DenseSource:
    chosen, _ = options.choose(source.feature_names, source.n_features)
    if chosen is not None:
        source.select(chosen)
    return source


def _side_by_side(
    paths: list[str], opener: Opener, options: ReadOptions, purpose: str
) -> tuple[DenseSource, list[tuple[str, ...]]]:
    """Also returns the names of each file's features."""
    first: File | None = None
    groups: list[ColumnGroup] = []
    order: list[int] = []
    names: list[tuple[str, ...]] = []
    notes: dict[str, None] = {}
    times: set[str | None] = set()
    left_out: dict[str, None] = {}
    kept: dict[str, Column] = {}
    weights, declares_nodata = None, False
    for path, file in zip(paths, each_file(paths, opener, options), strict=True):
        if file is None:
            if options.as_band:
                raise InputError(f"{redact(path)} is empty, so it cannot {purpose}.")
            names.append(())
            continue
        if not isinstance(part := file.source, DenseSource):
            raise InputError(f"{file.name} is sparse, so it cannot {purpose}.")
        layout, time = Layout.of(part).apart_from_time()
        layout = replace(layout, shape=part.shape)
        if first is None:
            first, grid, described = file, layout, part.description
        grid.check(layout, first.name, file.name, purpose)
        notes |= dict.fromkeys([] if options.as_band else compare_variables(first, file))
        times.add(time)
        is_many = len(paths) > _MOST_OPEN
        groups += [replace(g, data=_Reopened(g.data)) if is_many else g for g in part.groups]
        order += [len(order) + place for place in part.order or range(part.n_features)]
        names.append(part.feature_names or tuple(map(str, range(part.n_features))))
        notes |= dict.fromkeys(part.known_notes)
        left_out |= dict.fromkeys(part.description.left_out)
        weights, kept = weights or part.weights, dict(part.kept) | kept
        declares_nodata |= part.declares_nodata
    if first is None:
        raise EmptyError(f"None of the {len(paths):,} files of {options.name} has rows.")
    source = DenseSource(first.source.shape, groups, None if order == sorted(order) else order)
    if len(source.shape) > 1 and not is_url(first.path):  # a raster was opened without coordinates
        described = opener(first.path, replace(options, name=first.name)).description
    if len(times) > 1 and grid.time_axis is not None:  # the rows have no one file's times
        dim = grid.dims[grid.time_axis]
        steady = {name: c for name, c in described.coordinates.items() if dim not in c.dims}
        id_name = described.id_name if described.id_name in steady else None
        described = replace(described, coordinates=steady, id_name=id_name)
    source.description = replace(
        described, left_out=tuple(left_out), field=described.field and Field.flat(len(order))
    )
    source.known_notes, source.declares_nodata, source.kept = tuple(notes), declares_nodata, kept
    if weights is not None:
        source.set_weights(weights)
    return source, names
