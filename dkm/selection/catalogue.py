"""The indices: what each is called, how it picks k, and how much it counts in the vote."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

# Curves hold a value for k=1 and for each k after it. A rule scores them: higher is better.
Curves = dict[str, np.ndarray]


def as_curves(figures: Sequence[dict[str, float]]) -> Curves:
    """From the indices of each k to the values of each index."""
    return {name: np.array([one[name] for one in figures]) for name in figures[0]}


@dataclass(frozen=True)
class Rule:
    wording: str
    score: Callable[[Curves, str], np.ndarray]


def _previous(values: np.ndarray) -> np.ndarray:
    return np.append(np.nan, values[:-1])


def _sharpest_fall(curves: Curves, name: str) -> np.ndarray:
    gains = np.where(curves[name] > 0, curves[name], np.nan)  # a poor fit can make a gain negative
    return _previous(gains) / gains


def _sharpest_bend(curves: Curves, name: str) -> np.ndarray:
    return np.diff(np.log(curves[name]), n=2, prepend=np.nan, append=np.nan)


def _first_near_the_top(curves: Curves, name: str) -> np.ndarray:
    values = curves[name]
    bar = np.fmax.reduce((values - curves[f"{name}_se"])[1:], initial=-np.inf)
    earliness = -np.arange(len(values))
    return np.select([values >= bar, values < bar], [earliness, -np.inf], default=np.nan)


HIGHEST = Rule("highest", lambda curves, name: curves[name])
LOWEST = Rule("lowest", lambda curves, name: -curves[name])
MOST = Rule("most", lambda curves, name: np.where(curves[name] == 0, -np.inf, curves[name]))
FALL = Rule("sharpest fall", _sharpest_fall)
BEND = Rule("sharpest bend", _sharpest_bend)
NEAR_TOP = Rule("first within one standard error of the highest", _first_near_the_top)


@dataclass(frozen=True)
class Index:
    title: str
    rule: Rule | None = None
    votes: int = 0


# Votes follow each index's record in benchmarks/consensus.py. Those that lean hard to one end of
# the range, are noisy, or repeat another, are shown without one.
INDICES = {
    "objective": Index("Objective"),
    "wcss": Index("WCSS (trace W)"),
    "explained_variance": Index("Explained variance"),
    "elbow": Index("Elbow", HIGHEST, 3),
    "calinski_harabasz": Index("Calinski-Harabasz", HIGHEST, 3),
    "separated": Index("Separated clusters", MOST, 3),
    "hartigan": Index("Hartigan", FALL, 2),
    "gap": Index("Gap statistic", NEAR_TOP, 2),
    "silhouette": Index("Silhouette", HIGHEST, 1),
    "davies_bouldin": Index("Davies-Bouldin", LOWEST, 1),
    "krzanowski_lai": Index("Krzanowski-Lai", HIGHEST, 1),
    "bic": Index("BIC", LOWEST, 1),
    "c_index": Index("C-index", LOWEST, 1),
    "dunn": Index("Dunn", HIGHEST),
    "ray_turi": Index("Ray-Turi", LOWEST),
    "xie_beni": Index("Xie-Beni", LOWEST),
    "pbm": Index("PBM", HIGHEST),
    "ball_hall": Index("Ball-Hall", BEND),
    "ratkowsky_lance": Index("Ratkowsky-Lance", HIGHEST),
    "point_biserial": Index("Point-biserial", HIGHEST),
    "stability": Index("Stability", HIGHEST),
}
