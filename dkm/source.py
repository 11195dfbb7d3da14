"""What the engine needs from any input: rows that can be read a box at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from dkm.boxes import Box, whole
from dkm.files import Files


@dataclass(frozen=True)
class Values:
    """The rows of one box, in C order."""

    # (m, d): a C-contiguous array in native byte order, or a SciPy CSR array without duplicates.
    rows: Any
    weights: np.ndarray | None = None  # (m,) float64
    nodata: np.ndarray | None = None  # (m,) True where a declared nodata value occurs


@dataclass(frozen=True)
class Coordinate:
    """Values along row axes, as a store holds them: times are numbers, with units in `attrs`."""

    dims: tuple[str, ...]
    values: Any  # has `shape` and `dtype`; indexing with slices reads a NumPy array
    attrs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Field:
    """The grid that the features fill, in C order, where each row is a whole field."""

    sizes: dict[str, int]  # of each dimension
    coordinates: dict[str, Coordinate] = field(default_factory=dict)
    grid_mapping: str | None = None

    @classmethod
    def flat(cls, n_features: int) -> Self:
        """For cells that fill no grid."""
        return cls({"feature": n_features})

    def of_variables(self, names: list[str]) -> Self:
        """The grid of several such fields, one after another."""
        along = {"variable": Coordinate(("variable",), np.array(names, object))}
        sizes = {"variable": len(names)} | self.sizes
        return replace(self, sizes=sizes, coordinates=self.coordinates | along)

    def loaded(self) -> Self:
        """With no reference to the input."""
        coordinates = {
            name: replace(each, values=np.array(each.values[whole(each.values.shape)]))
            for name, each in self.coordinates.items()
        }
        return replace(self, coordinates=coordinates)


@dataclass(frozen=True)
class InputDescription:
    """What a result says about its input."""

    location: str | None = None  # without credentials; None for an object
    dims: tuple[str, ...] = ("row",)  # one name per row axis
    coordinates: dict[str, Coordinate] = field(default_factory=dict)
    grid_mapping: str | None = None  # the coordinate that holds the CRS
    id_name: str | None = None  # the coordinate that identifies the rows
    left_out: tuple[str, ...] = ()  # columns or variables that are not features
    blank: tuple[str, ...] = ()  # those of a text file with no value, but for trailing separators
    variables: dict[str, str] = field(default_factory=dict)  # of the features, with their units
    files: Files | None = None  # if the rows come from many
    field: Field | None = None  # if several dimensions hold the features
    calendar: str | None = None  # of the dates in the features' names
    annotations: tuple[str, ...] = ()  # further columns that can be kept

    @property
    def ids(self) -> Any:
        """The rows' IDs, read by `ids[start:stop]`, or None. Text comes as `str` objects."""
        return None if self.id_name is None else self.coordinates[self.id_name].values

    @property
    def key_names(self) -> tuple[str, ...]:
        """What tells rows apart: their ID, or else their position along each dimension."""
        return self.dims if self.id_name is None else (self.id_name,)


class Readable:
    """A source or an array: opened in one process, and read in tasks that may run in others."""

    library_bytes = 0  # the memory of libraries that only this kind of input loads

    def restrict(self, box: Box) -> Self:
        """What to send to a worker that will read only inside `box` (same coordinates).

        It may leave behind what reading does not need, such as names and the description.
        """
        return self

    def dependencies(self) -> dict[Any, Any]:
        """Futures on a cluster that reading needs, by key. See `resolve`."""
        return {}

    def resolve(self, results: dict[Any, Any]) -> Self:
        """A copy with the results of its `dependencies` in place."""
        return self

    def notes(self) -> list[str]:
        """What a summary should say about the input. May list the store and read a few rows."""
        return []

    def close(self) -> None:
        """Delete temporary files now. Otherwise they go with the last reference to this."""


class Column(Readable, ABC):
    """A value of any type for each row, which is carried to the outputs."""

    type: Any  # Arrow's

    @abstractmethod
    def batches(self, box: Box) -> Iterator[Any]:
        """The values of a box in C order, as Arrow arrays of a few megabytes."""


class Source(Readable, ABC):
    """An input. A row's number is its position in C order over `shape`."""

    shape: tuple[int, ...]  # the input's shape without its feature axis
    n_features: int
    dtype: np.dtype  # of `Values.rows`: float16/32/64, or any integer type
    # Sizes of the stored chunks along each row axis, as in Dask, or None if any box is as cheap
    # as any other. With several row axes, all but the last chunk of an axis are of one size.
    chunks: tuple[tuple[int, ...], ...] | None = None
    # Those of the caller's Dask collection, empty ones included, which lazy labels follow.
    own_chunks: tuple[tuple[int, ...], ...] | None = None
    feature_names: tuple[str, ...] | None = None
    in_memory: bool = False  # `read` returns views, or copies of data that the caller holds
    weighted: bool = False
    declares_nodata: bool = False  # missing rows are then skipped whatever the settings say
    nodata_value: int | None = None  # the one integer that marks every row of `Values.nodata`
    sparse: bool = False  # `Values.rows` is CSR
    description: InputDescription = InputDescription()
    kept: Mapping[str, Column] = {}  # those that --keep names

    @property
    def n_rows(self) -> int:
        return math.prod(self.shape)

    @property
    def row_bytes(self) -> float:
        """The mean size of one row of `Values`."""
        return self.n_features * self.dtype.itemsize + 8 * self.weighted

    @abstractmethod
    def read(self, box: Box) -> Values:
        """Read a box. Safe to call from several threads; damage raises `InputError`."""

    def with_gaps(self) -> Self:
        """The same rows with NaN for each missing value, in place of `Values.nodata`."""
        return self

    def locate(self, row: int) -> str:
        """Sentences that tell a user where a row is, each with a space before it."""
        description = self.description
        place = f" It is in {description.location}." if description.location else ""
        if description.files:
            n, within = description.files.locate(row)
            place = f" It is row {within} of {description.files.paths[int(n)]}."
        ids = description.ids
        return place if ids is None else f"{place} Its ID is {ids[row : row + 1][0]}."

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
