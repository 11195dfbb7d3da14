"""What a fit produces, as plain data that every layer can share."""

import hashlib
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from dkm.source import Field

Checkpoint = dict[str, np.ndarray]


@dataclass(frozen=True)
class Space:
    """Where distances are measured: `(row - offset) / scale`, then what the metric asks for."""

    metric: str = "euclidean"
    offset: np.ndarray | None = None
    scale: np.ndarray | None = None

    @property
    def spherical(self) -> bool:
        return self.metric in ("cosine", "correlation")

    @property
    def cost_scale(self) -> float:
        """For unit vectors, 1 - similarity is half the squared distance."""
        return 0.5 if self.spherical else 1.0

    def to_data_units(self, centers: np.ndarray) -> np.ndarray:
        """Undo the scaling. Spherical centres are directions, and stay unit vectors."""
        if self.spherical or self.offset is None:
            return centers
        return (centers if self.scale is None else centers * self.scale) + self.offset


@dataclass(frozen=True, eq=False)
class Preparation:
    """What is done to each row as it is read, in this order. `Space` comes after."""

    used: np.ndarray | None = None  # True for the input's features that count. d is their number
    series: np.ndarray | None = None  # (d,) gaps are interpolated among features of one number,
    positions: np.ndarray | None = None  # (d,) which lie here
    fill: np.ndarray | None = None  # (d,) or else they take these values
    normalize: float | None = None  # the sum that each row is scaled to
    log1p: bool = False
    # A row becomes `(row - mean) / divisors @ components.T / whitening`.
    mean: np.ndarray | None = None  # (d,)
    deviation: np.ndarray | None = None  # (d,)
    standardize: bool = False
    components: np.ndarray | None = None  # (N, d) orthonormal
    variances: np.ndarray | None = None  # (N,) along the components
    whitening: np.ndarray | None = None  # (N,) if they are whitened

    @property
    def given(self) -> dict[str, Any]:
        """The fields that are in use."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: x for name, x in values.items() if x is not None and x is not False}

    @property
    def fills(self) -> bool:
        return self.fill is not None or self.positions is not None

    def for_input(self, values: np.ndarray) -> np.ndarray:
        """Rows of d values, widened with NaN for the features that are left out."""
        if self.used is None:
            return values
        widened = np.full((len(values), len(self.used)), np.nan)
        widened[:, self.used] = values
        return widened

    @property
    def divisors(self) -> np.ndarray:
        assert self.deviation is not None
        return np.where(self.standardize & (self.deviation > 0), self.deviation, 1.0)

    @property
    def variance_shares(self) -> np.ndarray:
        """Of all the features' variance, along each component."""
        assert self.variances is not None
        return self.variances / (np.square(self.deviation / self.divisors).sum() or 1.0)

    def __bool__(self) -> bool:
        return bool(self.digest)

    @cached_property
    def digest(self) -> str:
        parts = [name.encode() + np.asarray(x, float).tobytes() for name, x in self.given.items()]
        return hashlib.sha256(b"".join(parts)).hexdigest() if parts else ""

    @cached_property
    def unprojected(self) -> "Preparation":
        """The steps before the scaling and projection."""
        later = "mean", "deviation", "standardize", "components", "variances", "whitening"
        return Preparation(**{name: x for name, x in self.given.items() if name not in later})


AS_READ = Preparation()


@dataclass(frozen=True)
class Prices:
    """Under size bounds, a row goes to the least of weight * squared distance + price."""

    values: np.ndarray  # (k,)
    mean_weight: float | None = None  # of the fit's rows; None if weights are not to count
    # The rest holds only for the rows of the fit. Equal rows may have to be split, so each cost
    # gains a random part of `jitter`, keyed by the row's number and the cluster.
    jitter: float = 0.0
    rows: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # exceptions, rising,
    labels: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))  # and where they go


@dataclass(frozen=True)
class Model:
    """All that is needed to label rows."""

    space: Space
    centers: np.ndarray  # (k, d) float64, in `space`. With principal components, (k, N)
    feature_names: tuple[str, ...] | None = None  # the input's
    preparation: Preparation = AS_READ
    means: np.ndarray | None = None  # (k, d) of each cluster's rows before they are projected
    field: "Field | None" = None  # the grid that the input's features fill
    prices: Prices | None = None  # if size bounds bind

    @property
    def n_features(self) -> int:
        """The input's."""
        if self.preparation.used is not None:
            return len(self.preparation.used)
        components = self.preparation.components
        return int((self.centers if components is None else components).shape[1])

    @property
    def cluster_centers(self) -> np.ndarray:
        centers = self.space.to_data_units(self.centers) if self.means is None else self.means
        return self.preparation.for_input(centers)

    def for_new_rows(self) -> "Model":
        """Rows that are not the fit's have no exceptions, and are taken to have its mean weight."""
        if self.prices is None:
            return self
        return replace(self, prices=Prices(self.prices.values / (self.prices.mean_weight or 1.0)))

    def input_feature(self, feature: int) -> int:
        """The position in the input of one of the d features that are used."""
        used = self.preparation.used
        return feature if used is None else int(np.flatnonzero(used)[feature])


@dataclass(frozen=True)
class Fit:
    """A model and how the run that made it ended."""

    model: Model
    n_iter: int
    stop_reason: str  # "converged" (no row moved), "tol", "near-ties" or "max_iter"
    objectives: np.ndarray  # (n_iter,) the objective at each iteration
    unbounded_inertia: float | None = None  # of the same job without its size bounds, if they bind

    @property
    def converged(self) -> bool:
        return self.stop_reason != "max_iter"


@dataclass(frozen=True)
class Clusters:
    """The rows nearest to each centre of a model. Values are weighted, and in its space."""

    inertia: float
    counts: np.ndarray  # (k,) int64 rows
    weights: np.ndarray  # (k,) total weight
    objectives: np.ndarray  # (k,) each cluster's part of the inertia
    means: np.ndarray  # (k, d) the centre itself where a cluster is empty
    scatter: np.ndarray  # (k, d) sum of squared differences from the mean
    exemplars: np.ndarray  # (k, m) numbers of the rows nearest the centre, padded with -1
    exemplar_distances: np.ndarray  # (k, m)
    _: KW_ONLY
    unprojected: np.ndarray | None = None  # a fit's `Model.means`, until the model has them


@dataclass(frozen=True)
class Sample:
    """Rows drawn from a dataset, in the order drawn: any prefix is a sample too."""

    index: np.ndarray  # (m,) int64 row numbers
    rows: np.ndarray  # (m, d) float64, in the dataset's space
    weights: np.ndarray  # (m,)


@dataclass(frozen=True)
class PlotData:
    """What the plots draw of a sample. It holds no rows."""

    labels: np.ndarray  # (m,)
    points: np.ndarray  # (m, 2) on the principal components, or on one or two features; rounded
    centers: np.ndarray  # (k, 2) on the same axes
    shares: np.ndarray  # (2,) of the variance, for principal components
    silhouettes: np.ndarray  # (m,)
    mean_silhouette: float
    simplified: bool  # with too few rows in each cluster, silhouettes use the centres
    image_side: int | None  # if the features vary like the pixels of a square image

    @property
    def has_silhouettes(self) -> bool:
        return bool(self.labels.min() < self.labels.max())


@dataclass(frozen=True)
class Progress:
    """One finished step of a fit. With several runs, the figures are the longest-running one's."""

    stage: str  # "seeding" or "iterating"
    iteration: int
    objective: float | None
    moved: int | None  # None where earlier labels were not kept
    checkpoint: Callable[[], Checkpoint]  # stays valid after the fit has moved on
