"""What the plots and tables say about a fit, in numbers and in words."""

import math
import re
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dkm.model import PlotData
from dkm.report.kept import Kept
from dkm.selection import standouts
from dkm.selection.colours import cluster_colours
from dkm.selection.exact_indices import pooled
from dkm.selection.plot_data import with_plot_data
from dkm.selection.units import stem_of
from dkm.storage.kept_summary import read_kept
from dkm.storage.result import Result

MOST_TRAITS = 3
MOST_EXEMPLARS = 3
EMBEDDING_FEATURES = 32  # from so many on, features that are only numbered mean nothing alone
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


def start_of(text: str, most: int) -> str:
    return shortened(text if len(text) <= most else f"{text[: most - 1]}…", most)


class ReportData:
    def __init__(self, result: Result) -> None:
        self.result = result
        self.model = result.fit.model
        self.clusters = result.clusters
        self.k, self.n_axes = self.model.centers.shape  # of the space that was clustered
        self.is_projected = self.model.means is not None
        self.n_features = self.n_axes if self.model.means is None else self.model.means.shape[1]
        self.whole = pooled(self.clusters, self.model.space.spherical)
        self.has_many = self.k > standouts.MANY
        self.kept = Kept(read_kept(result.group))
        self.spreads = standouts.spreads(self.clusters, self.model.space.metric)
        drift = result.summary.get("drift")
        self.drifts = np.array(drift["clusters"]) if drift else None

    @cached_property
    def colours(self) -> np.ndarray:
        return cluster_colours(self.model.centers)

    @cached_property
    def is_embedding(self) -> bool:
        """Whether naming a feature would tell a reader nothing."""
        is_mapped = self.is_cube or self.model.field
        if is_mapped or self.n_features < (2 if self.kept.text_name else EMBEDDING_FEATURES):
            return False
        names = self.model.feature_names or ()
        # Numbers that start elsewhere are dates or wavelengths, which do say something.
        counts_up = not names or re.fullmatch(r"\D*0*[01]]?", names[0]) is not None
        return counts_up and len({stem_of(name) for name in names}) <= 1

    @property
    def spread_wording(self) -> str:
        names = {"euclidean": "root mean square distance", "manhattan": "mean L1 distance"}
        name = names.get(self.model.space.metric, "mean of 1 − similarity")
        return f"its rows' {name} to its centre"

    @cached_property
    def extremes(self) -> dict[str, np.ndarray]:
        return standouts.extremes(self.clusters, self.model.space.metric)

    @property
    def is_cube(self) -> bool:
        return self.result.labels is not None and self.result.labels.ndim > 1

    @property
    def objective_name(self) -> str:
        names = {"euclidean": "within-cluster sum of squares", "manhattan": "sum of L1 distances"}
        return names.get(self.model.space.metric, "sum of 1 − similarity")

    def feature_name(self, feature: int) -> str:
        names, feature = self.model.feature_names, self.model.input_feature(feature)
        name = str(feature) if names is None else names[feature]
        return f"feature {name}" if name.isdecimal() else name

    def axis_name(self, axis: int) -> str:
        return f"component {axis + 1}" if self.is_projected else self.feature_name(axis)

    @property
    def has_unit_centers(self) -> bool:
        return self.model.space.spherical and not self.is_projected

    @property
    def units(self) -> str:
        """Of the centres."""
        steps = self.model.preparation
        done = ["normalising"] * bool(steps.normalize) + ["log(1 + x)"] * steps.log1p
        return f"after {' and '.join(done)}" if done else "in the data's units"

    def largest(self, count: int) -> np.ndarray:
        """The numbers of the largest clusters, in order of number."""
        return np.sort(standouts.largest(self.clusters, count))

    @property
    def explained(self) -> float:
        total = self.whole.scatter.sum()
        return float(1 - self.clusters.scatter.sum() / total) if total else 0.0

    def contrasts(self, clusters: np.ndarray | list[int]) -> np.ndarray:
        """How far these clusters' means are from that of all rows, in standard deviations."""
        means, overall, deviations = self._moments
        # A constant feature has at most the rounding of its means for a spread.
        varying = deviations > np.abs(1e-14 * overall)
        return (means[clusters] - overall) / np.where(varying, deviations, np.inf)

    @cached_property
    def _moments(self) -> tuple[Any, Any, Any]:
        """Each feature's mean in each cluster, and its mean and deviation in all rows."""
        model, whole = self.model, self.whole
        if self.is_projected:
            return model.means, model.preparation.mean, model.preparation.deviation
        return self.clusters.means, whole.means[0], np.sqrt(whole.scatter[0] / whole.weights[0])

    @cached_property
    def plot_data(self) -> PlotData | None:
        return with_plot_data(self.result)[0].plot_data

    def sample_wording(self, drawn: PlotData) -> str:
        count = len(drawn.labels)
        return f"{'all' if count >= self.clusters.counts.sum() else 'a sample of'} {count:,} rows"

    def traits(self, cluster: int) -> list[Trait]:
        """The features whose means in a cluster are farthest from those of all rows."""
        contrasts, space = self.contrasts([cluster])[0], self.model.space
        means, overall, _ = self._moments
        means, overall = space.to_data_units(np.array([means[cluster], overall]))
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
