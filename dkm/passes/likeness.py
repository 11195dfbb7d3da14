"""Whether new rows are like those of the fit, judged by a few of them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dkm.kernels.sums.costs import costs_of
from dkm.model import Clusters, Model
from dkm.passes.assign import labels_under
from dkm.passes.base import RunCache
from dkm.passes.blocks import Block, span_of
from dkm.passes.labelling import Label

PROBED_ROWS = 2_048
PROBED_VALUES = 2**20
LEAST_SHARE = 0.005  # of the rows: fewer far ones are outliers
MOST_UNSEEN = 0.1
SURPRISE = 6  # like rows would be as far with a chance under e to the minus this
# Distances vary less from row to row in many dimensions, so a smaller factor counts there.
FAR, FAR_IN_MANY, MANY_FEATURES = 3, 2, 16
SMALL, SMALL_SHARE, SMALL_ROWS = 4, 0.8, 30
_ADVICE = "Check its units, scaling and order of features, or fit again."

# (m, 2): each row's distance over the usual one, and its size over its centre's.
Probes = np.ndarray


@dataclass(frozen=True)
class Baseline:
    """How far the fit's rows were from their centres."""

    usual: np.ndarray  # (k,) the mean cost of a row, and at least that of all rows
    stride: int  # between probed rows
    least_far: float
    unseen: float  # the share of like rows that may lie where the fit had none
    checks_size: bool

    @classmethod
    def of(cls, model: Model, clusters: Clusters | None, n_new: int) -> "Baseline | None":
        """None for given centres, and where the fit has too few rows to tell."""
        if clusters is None:
            return None
        n, (k, d) = int(clusters.counts.sum()), model.centers.shape
        if n < 2 * k + 5 or not clusters.inertia:
            return None
        own = clusters.objectives / np.where(clusters.weights > 0, clusters.weights, np.inf)
        usual = np.maximum(own, clusters.inertia / clusters.weights.sum())
        # Centres lie nearer to the rows that made them than to others.
        usual *= (n + k) / (n - k) / model.space.cost_scale
        stride = n_new // max(min(PROBED_ROWS, PROBED_VALUES // d), 2 * SMALL_ROWS) | 1
        # As Good and Turing reckon it: far rows of the fit became clusters of their own.
        unseen = min(clusters.counts[clusters.counts <= 2].sum() / n, MOST_UNSEEN)
        least_far = FAR_IN_MANY if d >= MANY_FEATURES else FAR
        return cls(usual, stride, least_far, unseen, n_new >= SMALL_ROWS)

    def chosen(self, block: Block) -> np.ndarray:
        """The positions of the rows to probe."""
        return np.arange(
            -span_of(block.box, block.shape).start % self.stride, len(block), self.stride
        )

    def probe(self, some: Block, labels: np.ndarray, centers: np.ndarray) -> Probes:
        space, usual = some.space, self.usual[labels]
        power = 1 if space.metric == "manhattan" else 2
        used, places = np.unique(labels, return_inverse=True)
        centers = centers[used]
        distances = (some.costs(places.astype(np.int32), centers) / usual) ** (1 / power)
        if space.spherical or not self.checks_size:
            return np.column_stack([distances, np.ones(len(labels))])
        zero = np.zeros(centers.shape[1]) if space.offset is None else -space.offset
        zero = zero if space.scale is None else zero / space.scale
        own = costs_of(some.rows, np.zeros_like(labels), zero[None], power == 1)
        theirs = (np.abs(centers - zero) ** power).sum(axis=1)[places]
        # Rows of zeros have no scale, and a cluster that reaches zero has small rows of its own.
        telling = (own > 0) & (theirs > usual)
        sizes = np.divide(own, theirs, out=np.ones(len(own)), where=telling) ** (1 / power)
        return np.column_stack([distances, sizes])

    def cautions(self, found: Sequence[Probes]) -> list[str]:
        """A sentence if the probed rows are unlike the fit's, or none."""
        probes = np.concatenate([np.empty((0, 2)), *found])
        distances, sizes = probes.T
        far = -np.sort(-distances[distances > self.least_far])
        if not len(far) and not (sizes < 1 / SMALL).any():
            return []
        counts = np.arange(1, len(far) + 1)
        shares = counts / len(probes)
        # By Markov's inequality at most 1/t² of like rows are t times as far. This is Chernoff's
        # bound on finding so many.
        surprises = counts * (np.log(shares / (far**-2 + self.unseen + 1e-300)) - 1)
        if ((surprises > SURPRISE) & (shares >= LEAST_SHARE)).any():
            count = int(np.argmax(surprises)) + 1
            times = float(f"{far[count // 2]:.2g}")
            finding = f"lie about {times:,g} times as far from the nearest centre as the fit's did"
        elif len(probes) >= SMALL_ROWS and np.mean(sizes < 1 / SMALL) >= SMALL_SHARE:
            count = int((sizes < 1 / SMALL).sum())
            finding = "have far smaller values than the nearest cluster's"
        else:
            return []
        share = f"{100 * count / len(probes):.{2 + (count == len(probes))}g}%"
        return [f"This data is unlike the fit's: {share} of the rows tested {finding}. {_ADVICE}"]


@dataclass(frozen=True)
class LabelAndProbe(Label):
    """Gives the totals of `Label`, and the probes."""

    baseline: Baseline | None = None

    @staticmethod
    def merge(left: Any, right: Any) -> Any:  # type: ignore[override]
        return left[0] + right[0], left[1] + right[1]

    def visit(self, cache: RunCache, state: Any, block: Block) -> Any:
        totals, found = state or (None, ())
        if self.baseline and len(chosen := self.baseline.chosen(block)):
            some = block.take(chosen)
            labels = labels_under(cache, some, self.centers, self.prices)
            found += (self.baseline.probe(some, labels, self.centers),)
        return super().visit(cache, totals, block), found


@dataclass
class Watch:
    """Labels blocks for Python's `predict`, probes them, and logs at most one warning."""

    label: Callable[[Block, np.ndarray], None]
    baseline: Baseline
    centers: np.ndarray
    is_lazy: bool  # then no one sees all blocks, so each is judged alone
    found: list[Probes] = field(default_factory=list)
    has_warned: bool = False

    def __call__(self, block: Block, out: np.ndarray) -> None:
        self.label(block, out)
        if not len(chosen := self.baseline.chosen(block)):
            return
        some = block if len(chosen) == len(block) else block.take(chosen)
        probes = self.baseline.probe(some, out[chosen], self.centers)
        if self.is_lazy:
            self.warn([probes])
        else:
            self.found.append(probes)

    def warn(self, found: Sequence[Probes]) -> None:
        for caution in self.baseline.cautions(found):
            if not self.has_warned:
                self.has_warned = True
                logging.getLogger("dkm").warning("%s", caution)
