"""What `--size-min` and `--size-max` come to, in rows."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from dkm.errors import InputError
from dkm.settings import Settings

MAX_BOUNDED_CLUSTERS = 4096  # the transport problem has an arc for each pair


@dataclass(frozen=True)
class SizeBounds:
    least: int
    most: int
    n_rows: int

    def hold(self, sizes: np.ndarray) -> bool:
        return bool(self.least <= sizes.min() and sizes.max() <= self.most)

    def among(self, n_rows: int) -> tuple[int, int]:
        """For a share of the rows."""
        return self.least * n_rows // self.n_rows, -(-self.most * n_rows // self.n_rows)


def size_bounds(settings: Settings, n_rows: int, k: int) -> SizeBounds:
    """A multiple of the mean size is rounded inwards, as far as can be met."""
    if k > MAX_BOUNDED_CLUSTERS:
        raise InputError(f"Size bounds take up to {MAX_BOUNDED_CLUSTERS:,} clusters, not {k:,}.")
    least, most, mean = settings.size_min or 0, settings.size_max or n_rows, Fraction(n_rows, k)
    if isinstance(least, str):
        least = min(math.ceil(Fraction(least[:-1]) * mean), math.floor(mean))
    if isinstance(most, str):
        most = max(math.floor(Fraction(most[:-1]) * mean), math.ceil(mean))
    if least > mean:
        raise InputError(
            f"--size-min {least} cannot be met: {k:,} clusters need {k * least:,} rows, but there "
            f"are {n_rows:,}. Give at most {math.floor(mean)}, or fewer clusters."
        )
    if most < mean:
        raise InputError(
            f"--size-max {most} cannot be met: {k:,} clusters hold {k * most:,} rows, but there "
            f"are {n_rows:,}. Give at least {math.ceil(mean)}, or more clusters."
        )
    return SizeBounds(least, min(most, n_rows), n_rows)
