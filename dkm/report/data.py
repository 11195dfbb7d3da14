"""What the plots and tables say about a fit, in numbers and in words."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dkm.model import PlotData
from dkm.selection.exact_indices import pooled
from dkm.selection.plot_data import with_plot_data
from dkm.storage.result import Result

MOST_TRAITS = 3
MOST_EXEMPLARS = 3
_DEGREES = ((1.5, "very "), (0.6, ""), (0.25, "slightly "))  # in standard deviations


class Trait(NamedTuple):
    level: str  # such as "very high"
    feature: str
    mean: str
    overall: str


def number(value: float | None, resolution: float = math.inf) -> str:
    """Three or four digits, and more where they are needed to show a step of `resolution`."""
    if value is None:
        return "–"
    digits = 3
    if value and 0 < resolution < abs(value):
        needed = math.ceil(math.log10(abs(value) / resolution)) + 1
        digits = max(digits, min(needed, 16))
    whole = 10 ** (digits - 1) <= abs(value) < 1e9
    return f"{value:,.0f}" if whole else f"{value:,.{digits}g}"


def precise(value: float) -> str:
    return f"{value:,.0f}" if 1e6 <= value < 1e15 else f"{value:,.7g}"


def percent(share: float) -> str:
    if 0 < share < 1e-4:
        return "<0.01%"
    return f"{share:.2%}" if 0 < share < 0.01 else f"{share:.1%}"


def shortened(name: str, most: int = 60) -> str:
    """A name cut in the middle, since long names often differ only at one end."""
    if len(name) > most:
        name = f"{name[: most // 2]}…{name[-(most // 2 - 1) :]}"
    return "".join(letter if letter.isprintable() else " " for letter in name)


class ReportData:
    def __init__(self, result: Result) -> None:
        self.result = result
        self.model = result.fit.model
        self.clusters = result.clusters
        self.k, self.n_features = self.model.centers.shape
        self.whole = pooled(self.clusters, self.model.space.spherical)

    @property
    def is_cube(self) -> bool:
        return self.result.labels is not None and self.result.labels.ndim > 1

    @property
    def objective_name(self) -> str:
        names = {"euclidean": "within-cluster sum of squares", "manhattan": "sum of L1 distances"}
        return names.get(self.model.space.metric, "sum of 1 − similarity")

    def feature_name(self, feature: int) -> str:
        names = self.model.feature_names
        name = str(feature) if names is None else names[feature]
        return f"feature {name}" if name.isdecimal() else name

    def largest(self, count: int) -> np.ndarray:
        """The numbers of the largest clusters, in order of number."""
        return np.sort(np.argsort(-self.clusters.weights, kind="stable")[:count])

    @property
    def explained(self) -> float:
        total = self.whole.scatter.sum()
        return float(1 - self.clusters.scatter.sum() / total) if total else 0.0

    @cached_property
    def contrasts(self) -> np.ndarray:
        """(k, d) how far each cluster's mean is from that of all rows, in standard deviations."""
        variances = self.whole.scatter / self.whole.weights
        # A constant feature has at most the rounding of its means for a spread.
        varying = variances > np.square(1e-14 * self.whole.means)
        deviations = np.sqrt(np.where(varying, variances, np.inf))
        return (self.clusters.means - self.whole.means) / deviations

    @cached_property
    def plot_data(self) -> PlotData | None:
        return with_plot_data(self.result)[0].plot_data

    def sample_wording(self, drawn: PlotData) -> str:
        count = len(drawn.labels)
        return f"{'all' if count >= self.clusters.counts.sum() else 'a sample of'} {count:,} rows"

    def traits(self, cluster: int) -> list[Trait]:
        """The features whose means in a cluster are farthest from those of all rows."""
        contrasts, space = self.contrasts[cluster], self.model.space
        means, overall = space.to_data_units(
            np.array([self.clusters.means[cluster], self.whole.means[0]])
        )
        found = []
        for feature in np.argsort(-np.abs(contrasts), kind="stable")[:MOST_TRAITS]:
            degrees = [word for least, word in _DEGREES if abs(contrasts[feature]) >= least]
            if degrees:
                step = abs(means[feature] - overall[feature])
                found.append(
                    Trait(
                        degrees[0] + ("high" if contrasts[feature] > 0 else "low"),
                        shortened(self.feature_name(feature)),
                        number(means[feature], step),
                        number(overall[feature], step),
                    )
                )
        return found

    def exemplars(self, cluster: int) -> list[str]:
        """The rows nearest a centre: their IDs, their places in a cube, or their numbers."""
        result = self.result
        rows = [row for row in result.clusters.exemplars[cluster, :MOST_EXEMPLARS] if row >= 0]
        if result.exemplar_ids is not None:
            return [shortened(str(name), 40) for name in result.exemplar_ids[cluster, : len(rows)]]
        if self.is_cube:
            places = (np.unravel_index(row, result.labels.shape) for row in rows)
            return [f"({', '.join(map(str, place))})" for place in places]
        return [str(row) for row in rows]

    def exemplar_wording(self) -> str:
        result = self.result
        if result.exemplar_ids is not None:
            return "by ID"
        if self.is_cube:
            return f"by ({', '.join(shortened(dim, 20) for dim in result.dims)}) index"
        return "by index, from 0"
