"""An array with named dimensions: which of them hold its features, and under what names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dkm.errors import EmptyError, InputError
from dkm.readers import cf
from dkm.readers.arrays import Array, widened
from dkm.readers.options import ReadOptions

FEATURE_DIMS = {"band", "bands", "c", "channel", "channels", "feature", "features", "variable"}
FEATURE_DIMS |= {"wavelength", "wavelengths"}


@dataclass(frozen=True)
class Variable:
    data: Array
    dims: tuple[str, ...] | None = None
    attrs: dict[str, Any] = field(default_factory=dict)  # those of the CF conventions count
    fill_origin: str | None = None  # what declared `_FillValue`, if no attribute did
    is_level: bool = False  # one of the coordinates that were stacked into its dimension
    notes: tuple[str, ...] = ()  # for the summary

    def __post_init__(self) -> None:
        object.__setattr__(self, "data", widened(self.data))

    @property
    def axes(self) -> tuple[str, ...]:
        rank = len(self.data.shape)
        if self.dims is None and rank == 2:
            return "row", "feature"
        return tuple(f"dim_{axis}" for axis in range(rank)) if self.dims is None else self.dims

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.axes, self.data.shape, strict=True))


Variables = dict[str, Variable]


def feature_dims(array: Variable, options: ReadOptions) -> tuple[str, ...]:
    given = options.settings.feature_dim
    if given is None and "feature_dim" in array.attrs:  # as `dkm convert` writes
        stored = tuple(np.ravel(array.attrs["feature_dim"]).tolist())
        given = stored if set(stored) <= set(array.axes) else None
    asked = given if isinstance(given, tuple) else (given,)
    dims = tuple(_feature_dim(array, each, options) for each in asked)
    if len(set(dims)) < len(dims):
        raise InputError(f"--feature-dim names {max(dims, key=dims.count)!r} more than once.")
    return dims


def _feature_dim(array: Variable, given: str | int | None, options: ReadOptions) -> str:
    axes = array.axes
    if given in axes:
        if not array.sizes[str(given)]:
            raise EmptyError(f"{options.name} is empty: it has no steps along {given!r}.")
        return str(given)
    if isinstance(given, int) and -len(axes) <= given < len(axes):
        return axes[given]
    likely = [dim for dim in axes if dim.lower() in FEATURE_DIMS]
    if given is None and len(likely) == 1:
        return likely[0]
    if given is None and len(axes) == 2:
        return axes[1]
    choices = ", ".join(
        f"{axis if array.dims is None else dim} (length {size:,})"
        for axis, (dim, size) in enumerate(array.sizes.items())
    )
    problem = (
        "does not say which axis holds its features" if given is None else f"has no axis {given!r}"
    )
    raise InputError(f"{options.name} {problem}. Set --feature-dim to one of: {choices}.")


def names_along(dim: str, coordinates: Variables, options: ReadOptions) -> list[str] | None:
    """The values of a dimension's coordinate, or for a stacked one such as "lat=10.0 lon=2.5"."""
    along = {name: c for name, c in sorted(coordinates.items()) if c.axes == (dim,)}
    if dim in along:
        return cf.as_names(along[dim].data[:], along[dim].attrs)
    # A file does not say which coordinates were stacked, but a model's names do.
    known = re.findall(r"([^\s:=]+)=", options.features[0]) if options.features else []
    levels = [
        [f"{name}={value}" for value in cf.as_names(level.data[:], level.attrs)]
        for name, level in along.items()
        if level.is_level or name in known
    ]
    return [" ".join(parts) for parts in zip(*levels, strict=True)] or None


def band_names(descriptions: Sequence[str], options: ReadOptions) -> list[str] | None:
    """The bands' descriptions, unless bands are asked for in another way, such as by number."""
    usable = all(descriptions) and len(set(descriptions)) > 1
    asked = options.wanted or options.settings.exclude or ()
    return list(descriptions) if usable and set(asked) <= set(descriptions) else None


def shown_sizes(sizes: dict[str, int]) -> str:
    return "(" + ", ".join(f"{dim}: {size}" for dim, size in sizes.items()) + ")"
