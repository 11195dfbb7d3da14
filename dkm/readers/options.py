"""What the caller asked of an input, and the choice of its columns."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from dkm.errors import InputError, suggestion
from dkm.settings import Settings

_MOST_LISTED = 20
_WHOLE, _FRACTION = re.compile(r"(=-?\d+)\.0(?= |$)"), re.compile(r"(?<==)-?\d+\.\d+(?= |$)")
DATE = re.compile(r"(^|[:=])(\d{4}-\d\d-\d\d|\S+ \w+ since )")


class FeatureError(InputError):
    """An input could be read, but its features are not the model's."""


@dataclass(frozen=True)
class ReadOptions:
    """What the caller asked of an input, and what opening it has found out so far."""

    settings: Settings
    features: tuple[str, ...] | None = None  # a model's
    temporary: str | None = None
    name: str = "The input"  # for messages
    file: str | None = None  # the HDF5 file that holds the input
    any_case: bool = False  # names were typed by hand, so their letter case need not match
    unnamed: bool = False  # a table's columns have only positions for names
    ignores_declared: bool = False  # --nodata none
    picked: bool = True  # numbers among the model's names may be positions that --columns picked
    keep: tuple[str, ...] = ()  # columns for the outputs. An input need not have them all.
    needs_ids: bool = True  # or else --id-column may be in another table
    is_metadata: bool = False  # the table gives no features
    one_of_many: bool = False  # files
    as_band: bool = False  # an array that names no feature axis is one feature

    @property
    def wanted(self) -> tuple[str, ...] | None:
        return self.features or self.settings.columns

    @property
    def weights_and_ids(self) -> list[str]:
        """The names of the columns or variables that the settings take these from."""
        return [name for name in (self.settings.weights, self.settings.id_column) if name]

    @property
    def named(self) -> list[str]:
        """Every column or variable that is wanted beside the features."""
        return [*self.weights_and_ids, *self.keep]

    def kept_among(self, names: Collection[str]) -> list[str]:
        return [name for asked in self.keep if (name := self.spelling(asked, names)) in names]

    @property
    def buffer_bytes(self) -> int:
        """The bytes that one piece of an input may take."""
        return self.settings.memory // 16 if self.settings.memory else 2**28

    def fits_in_block(self, size: int) -> bool:
        """Whether the passes can take a piece of `size` bytes as one block."""
        if self.settings.memory:
            return size <= self.settings.memory / 5
        if size <= self.buffer_bytes:  # most inputs are spared a slow import
            return True
        from distributed.system import MEMORY_LIMIT

        return size <= MEMORY_LIMIT / 10

    def spelling(self, name: str, names: Collection[str]) -> str:
        """A name as the input writes it."""
        if not self.any_case or name in names:
            return name
        alike = [other for other in names if other.casefold() == name.strip().casefold()]
        return alike[0] if len(alike) == 1 else name

    def find(self, wanted: Sequence[str], names: Sequence[str], kind: str = "column") -> list[int]:
        """The positions of `wanted` among `names`."""
        positions = {name: position for position, name in enumerate(names)}
        wanted = [self.spelling(name, positions) for name in wanted]
        if missing := [name for name in wanted if name not in positions]:
            problem = f"{self.name} has no {kind} {listing(missing)}."
            if self.features and DATE.search(missing[0]):
                problem = f"The dates differ from the model's. {problem}"
            else:
                problem += suggestion(missing[0], names)
            error = FeatureError if self.features else InputError
            raise error(f"{problem} It has {listing(names)}.")
        counts = Counter(names)
        if repeated := [name for name in wanted if counts[name] > 1]:
            raise InputError(f"{self.name} has more than one {kind} called {repeated[0]!r}.")
        return [positions[name] for name in wanted]

    def match(self, names: Sequence[str] | None) -> list[int] | None:
        """Where each of the model's features is among `names`, or None to take them in order."""
        wanted = self.features
        if not wanted or not names or tuple(names) == wanted:
            return None
        if not (can_match_by(wanted) and can_match_by(names)):
            return None
        if repeated := [name for name, count in Counter(wanted).items() if count > 1]:
            raise FeatureError(
                f"{self.name} cannot be matched by name, since more than one feature is called "
                f"{repeated[0]!r}. Give the same names in the same order, or make them unique."
            )
        return self.find(wanted, spelled_as(wanted, names), "feature")

    def choose(
        self, names: Sequence[str] | None, count: int
    ) -> tuple[list[int] | None, tuple[str, ...] | None]:
        """The features to use (None for all) and their names. Without names, positions serve."""
        wanted, given = self.wanted, None if names is None else tuple(names)
        if wanted is None or given == wanted:
            return None, given
        if names is None:
            positional = self.picked and all(n.isdecimal() and int(n) < count for n in wanted)
            picks_some = positional and (self.settings.columns or len(wanted) < count)
            if self.features and not picks_some:  # a model's names say nothing about this input
                return None, None
            names = [str(position) for position in range(count)]
        if not self.features:
            return self.find(wanted, names), wanted
        order = self.match(names)
        return order, tuple(names) if order is None else wanted


def spelled_as(wanted: Sequence[str], names: Sequence[str]) -> tuple[str, ...]:
    """The names of cells, written as in `wanted` where they have the same coordinates."""
    if "=" not in wanted[0] or set(wanted) <= set(names):
        return tuple(names)
    spelled = dict(zip(map(_plain_cell, wanted), wanted, strict=True))
    return tuple(spelled.get(_plain_cell(name), name) for name in names)


def with_variable_first(name: str) -> str:
    """A dataset's name for a cell along the dimension `variable`, which a result's centres have."""
    return re.sub(r"^variable=(\S+) ", r"\1:", name)


def _plain_cell(name: str) -> str:
    """A cell's name whatever the type of its coordinates: whole numbers, float32 or float64."""
    name = _WHOLE.sub(r"\1", with_variable_first(name))  # whole numbers keep all their digits
    return _WHOLE.sub(r"\1", _FRACTION.sub(lambda found: str(np.float32(found[0])), name))


def can_match_by(names: Sequence[str]) -> bool:
    """False for one name throughout, or for band numbers that start again in each file."""
    distinct = set(names)
    repeats = len(distinct) < len(names)
    return not (repeats and (len(distinct) == 1 or all(map(str.isdecimal, distinct))))


def listing(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_LISTED
    shown = ", ".join(map(repr, names[:_MOST_LISTED])) or "none"
    return f"{shown} and {rest:,} more" if rest > 0 else shown
