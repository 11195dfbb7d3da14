"""The kinds of value that an option can take.

`parse` reads what was typed on a command line. `check` validates a Python or TOML value and returns
its normal form. Both raise `InputError` with a message that the option's name completes.
"""

import csv
import math
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from dkm.errors import InputError, suggestion


def _is_number(value: Any, kind: type = Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _number_or_text(text: str) -> Any:
    for convert in (int, float):
        with suppress(ValueError):
            return convert(text)
    return text


class Kind:
    """A kind of value. This base is any text."""

    metavar = "NAME"

    def parse(self, text: str) -> Any:
        return text

    def check(self, value: Any) -> Any:
        if not isinstance(value, str | os.PathLike) or not os.fspath(value):
            raise InputError(f"must be text, not {value!r}.")
        return os.fspath(value)


@dataclass(frozen=True)
class Text(Kind):
    metavar: str = "NAME"


class File(Kind):
    """A path or URL."""

    metavar = "PATH"


class Paths(File):
    """One path, or a tuple of several."""

    def check(self, value: Any) -> Any:
        paths = tuple(map(super().check, value if isinstance(value, list | tuple) else [value]))
        if not paths:
            raise InputError("must name at least one file.")
        return paths if len(paths) > 1 else paths[0]


class Table(Paths):
    """In Python, also a frame."""

    def check(self, value: Any) -> Any:
        return value if hasattr(type(value), "columns") else super().check(value)


class FolderOrNone(File):
    metavar = "FOLDER|none"


class Flag(Kind):
    def check(self, value: Any) -> bool:
        if not isinstance(value, bool):
            raise InputError(f"must be true or false, not {value!r}.")
        return value


@dataclass(frozen=True)
class Choice(Kind):
    choices: tuple[str, ...]

    def check(self, value: Any) -> str:
        if not isinstance(value, str) or value not in self.choices:
            hint = suggestion(str(value), self.choices)
            raise InputError(f"must be one of {', '.join(self.choices)}, not {value!r}.{hint}")
        return value


class Number(Kind):
    metavar = "X"

    def parse(self, text: str) -> Any:
        return _number_or_text(text)

    def check(self, value: Any) -> int | float:
        if not _is_number(value):
            raise InputError(f"must be a number, not {value!r}.")
        # A whole number stays one: a float cannot hold every int64 nodata value.
        return int(value) if isinstance(value, Integral) else float(value)


@dataclass(frozen=True)
class Count(Number):
    least: int = 1
    metavar = "N"

    def check(self, value: Any) -> int:
        if not _is_number(value, Integral) or not self.least <= value < 2**63:
            raise InputError(f"must be a whole number from {self.least} to 2^63-1, not {value!r}.")
        return int(value)


class Nodata(Number):
    metavar = "X|none"

    def check(self, value: Any) -> Any:
        if isinstance(value, str):
            value = self.parse(value.lower())
        if not _is_number(value) and not (isinstance(value, str) and value == "none"):
            raise InputError(f"must be a number, or none, not {value!r}.")
        return value if isinstance(value, str) else super().check(value)


class Tolerance(Number):
    def check(self, value: Any) -> float:
        if not 0 <= super().check(value) < math.inf:
            raise InputError(f"must be 0 or more, and finite, not {value!r}.")
        return float(value)


class Positive(Number):
    def check(self, value: Any) -> float:
        if not 1e-100 <= super().check(value) <= 1e100:
            raise InputError(f"must be a positive number, from 1e-100 to 1e100, not {value!r}.")
        return float(value)


class CountOrShare(Number):
    metavar = "N|SHARE"

    def parse(self, text: str) -> Any:
        number = _number_or_text(text.removesuffix("%"))
        if isinstance(number, str):
            return text
        if text.endswith("%"):
            return number / 100 if number <= 100 else text
        return number

    def check(self, value: Any) -> int | float:
        if isinstance(value, str):
            value = self.parse(value)
        if _is_number(value) and 0 < value < math.inf:
            if value <= 1 and not isinstance(value, Integral):
                return float(value)
            if value == int(value):
                return int(value)
        raise InputError(
            f"must be a count of rows, such as 100000, or a share, such as 0.1, not {value!r}."
        )


class Limit(CountOrShare):
    """It may be zero."""

    def check(self, value: Any) -> int | float:
        number = self.parse(value) if isinstance(value, str) else value
        return 0 if _is_number(number) and number == 0 else super().check(value)


@dataclass(frozen=True)
class SizeBound(Number):
    """A count of rows, or a multiple of the mean size, which stays text."""

    is_upper: bool
    metavar = "N|FACTORx"

    def check(self, value: Any) -> Any:
        value = self.parse(value) if isinstance(value, str) else value
        if _is_number(value, Integral):
            return Count(least=int(self.is_upper)).check(value)
        is_multiple = isinstance(value, str) and value.lower().endswith("x")
        factor: Any = self.parse(value[:-1]) if is_multiple else None
        least, most, example = (1, 1e18, "1.05x") if self.is_upper else (0, 1, "0.9x")
        if not (_is_number(factor) and least <= factor <= most):
            side = "1x or more" if self.is_upper else "up to 1x"
            raise InputError(
                f"must be a whole number of rows, or a multiple of the mean size ({side}) "
                f"such as {example}, not {value!r}."
            )
        return f"{factor:.15g}x"


class Size(Number):
    metavar = "SIZE"

    def check(self, value: Any) -> int:
        from dask.utils import parse_bytes

        # Dask reads a bare "GB" as 1 GB, which here is more likely an unset shell variable.
        has_digits = isinstance(value, str) and value.strip().startswith(tuple(".0123456789"))
        if has_digits or _is_number(value):
            with suppress(OverflowError, ValueError):
                if (size := parse_bytes(value)) > 0:
                    return size
        raise InputError(f"must be a size such as 500MB or 2GB, not {value!r}.")


class Names(Kind):
    """Names between commas. One that holds a comma goes in double quotes, as in a CSV header.

    A whole number, such as a position or a band's, stands for its digits.
    """

    metavar = "A,B,C"

    def check(self, value: Any) -> tuple[str, ...]:
        if isinstance(value, str):
            value = [name.strip() for name in next(csv.reader([value], skipinitialspace=True))]
        given = value if isinstance(value, Iterable) else [value]
        names = tuple(str(name) if _is_number(name, Integral) else name for name in given)
        if not names or not all(isinstance(name, str) and name for name in names):
            raise InputError(f"must be a list of names, not {value!r}.")
        if len(set(names)) < len(names):
            raise InputError(f"names {max(names, key=names.count)!r} more than once.")
        return names


class Axis(Kind):
    """A dimension's name or an axis number, or a tuple of several."""

    metavar = "NAME[,NAME]"

    def parse(self, text: str) -> Any:
        return int(text) if text.removeprefix("-").isdecimal() else text

    def check(self, value: Any) -> Any:
        if isinstance(value, str) and "," in value:
            value = list(map(self.parse, Names().check(value)))
        if not isinstance(value, list | tuple) or not value:
            return self._one(value)
        axes = tuple(map(self._one, value))
        return axes if len(axes) > 1 else axes[0]

    def _one(self, value: Any) -> str | int:
        if _is_number(value, Integral):
            return int(value)
        if not isinstance(value, str):
            raise InputError(f"must be a dimension's name or an axis number, not {value!r}.")
        return value


class Starts(dict[int, list[Any]]):
    """Given centres for each restart, by k. They have been checked."""


class Start(Kind):
    """A seeding's name, a file of centres, or the centres themselves.

    Centres become an array. A frame or DataArray stays in its dtype's metadata, as "labelled",
    until the job knows the data's features.
    """

    metavar = "NAME|PATH"

    def check(self, value: Any) -> Any:
        if isinstance(value, Starts):
            return value
        if isinstance(value, str | os.PathLike):
            return super().check(value)
        import numpy as np

        try:
            value = value.detach().double() if hasattr(value, "detach") else value  # a tensor
            centers = np.asarray(value.toarray() if hasattr(value, "toarray") else value)
            centers = centers.astype(np.float64, casting="same_kind")
        except (TypeError, ValueError):
            raise InputError("must be a seeding's name or a k x d array of numbers.") from None
        if centers.ndim > 2 and hasattr(value, "dims"):  # fields, as a result holds them
            centers = centers.reshape(len(centers), -1)
        if centers.ndim != 2:
            raise InputError(f"must be a k x d array, not one of shape {centers.shape}.")
        left_out = np.isnan(centers).all(axis=0)  # as a fit gives features that are always missing
        usable = np.isfinite(centers)
        usable |= left_out & ~left_out.all()
        if not usable.all():
            row, column = np.unravel_index(usable.argmin(), usable.shape)
            raise InputError(
                f"must not hold a gap, NaN or infinity, as centre {row} does in feature {column} "
                "(counting from 0)."
            )
        is_labelled = hasattr(value, "columns") or hasattr(value, "dims")
        given = {"labelled": value} if is_labelled else np.asarray(value).dtype.metadata
        return centers.view(np.dtype(np.float64, metadata=dict(given))) if given else centers


class Counts(Kind):
    """Values of k: 8, a range 2:10 with both ends, a stepped range 2:50:4, or a list 4,8,16."""

    metavar = "RANGE"
    most = 10_000

    def check(self, value: Any) -> tuple[int, ...]:
        if isinstance(value, str):
            value = [k for part in value.split(",") for k in self._span(part, value)]
        counts = {Count().check(k) for k in (value if isinstance(value, Iterable) else [value])}
        if not 0 < len(counts) <= self.most:
            raise InputError(f"must give from 1 to {self.most:,} values.")
        return tuple(sorted(counts))

    def _span(self, part: str, whole: str) -> range:
        numbers = [int(n) if n.strip().isdecimal() else 0 for n in part.split(":")]
        if len(numbers) > 3 or 0 in numbers:
            raise InputError(f"must look like 8, 2:10, 2:50:4 or 4,8,16, not {whole!r}.")
        first = numbers[0]
        last = numbers[1] if len(numbers) > 1 else first
        step = numbers[2] if len(numbers) > 2 else 1
        if first > last:
            raise InputError(f"must run from low to high, not {part!r}.")
        return range(first, last + 1, step)[: self.most + 1]
