"""The indices, the vote among them, and what a reader should know about its outcome."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

# Curves hold a value for k=1 and for each k after it. A rule scores them: higher is better.
Curves = dict[str, np.ndarray]
AGREED = 0.7  # the share of first choices below which the indices are said to disagree
SEVERAL = 0.25  # the share of first choices at the last k that calls for a longer range
ISOLATED = 6  # a cluster this many sums of radii from all others is real, however rare
LUMPY = 0.15  # a rise in the gap statistic, beyond its error, that noise hardly ever reaches
SHARP_ELBOW = 2  # the objective falls this many times faster before the elbow than after it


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


@dataclass
class Measurements:
    ks: list[int]  # rising from 1
    curves: Curves = field(default_factory=dict)  # NaN where an index is undefined
    sample_sizes: dict[str, int] = field(default_factory=dict)  # of the sampled indices
    has_valleys: bool | None = None  # None if every k is too large for the sample
    isolation: float = 0.0
    is_one_cloud: bool = False  # tested only where nothing else shows groups

    def add_sampled(self, curves: Curves, first: int, sample_size: int) -> None:
        """Add curves that start at position `first` in `ks`, and may stop short of the end."""
        for name, values in curves.items():
            self.curves[name] = np.full(len(self.ks), np.nan)
            self.curves[name][first : first + len(values)] = values
            self.sample_sizes[name] = sample_size


def recommend(found: Measurements, ks: Sequence[int]) -> dict[str, Any]:
    """Choose among `ks`, which are those measured, with or without the baseline. All is JSON."""
    asked = slice(len(found.ks) - len(ks), None)
    scores = _scores(found)
    support = _support(scores, len(found.ks))
    choices = {name: _choice(found.ks, score) for name, score in scores.items()}
    has_clusters = _has_clusters(found)

    leader = _choice(found.ks, support) or ks[0]
    best_k = 1 if has_clusters is False and 1 in ks else leader
    outcome: dict[str, Any] = {
        "best_k": best_k,
        "has_clusters": has_clusters,
        "at_edge": best_k in (ks[0], ks[-1]),
        "agreement": _share_choosing(choices, best_k),
        "support": _listed(support[asked]),
        "indices": {
            name: _entry(found, name, choices.get(name), asked)
            for name in INDICES
            if name in found.curves
        },
    }
    return outcome | {"cautions": _cautions(outcome, found, choices, ks)}


def verdict(outcome: dict[str, Any]) -> str:
    """The headline."""
    if outcome["has_clusters"] is False:
        return "No clusters found"
    return f"Best k: {outcome['best_k']}" + (
        "" if outcome["has_clusters"] else ", on weak evidence"
    )


def _scores(found: Measurements) -> dict[str, np.ndarray]:
    """Each index's liking for each k: NaN where it cannot judge, -inf where it rejects."""
    with np.errstate(all="ignore"):
        return {
            name: np.append(np.nan, index.rule.score(found.curves, name)[1:])
            for name, index in INDICES.items()
            if index.rule and name in found.curves
        }


def _choice(ks: Sequence[int], score: np.ndarray) -> int | None:
    return ks[int(np.nanargmax(score))] if (score > -np.inf).any() else None


def _support(scores: dict[str, np.ndarray], length: int) -> np.ndarray:
    """Each k's share of the points that it could have had: 1 for a first place, then 1/2, 1/4..."""
    points, possible = np.zeros((2, length))
    for name, score in scores.items():
        rising = np.sort(np.nan_to_num(score, nan=-np.inf))
        n_better = length - np.searchsorted(rising, score, "right")
        points += INDICES[name].votes * np.where(score > -np.inf, 0.5**n_better, 0)
        possible += INDICES[name].votes * ~np.isnan(score)
    return np.divide(points, possible, out=np.full(length, np.nan), where=possible > 0)


def _share_choosing(choices: dict[str, int | None], k: int) -> float:
    cast = sum(INDICES[name].votes for name, choice in choices.items() if choice)
    won = sum(INDICES[name].votes for name, choice in choices.items() if choice == k)
    return won / cast if cast else 0.0


def _has_clusters(found: Measurements) -> bool | None:
    """None where the evidence points neither way."""
    if shows_groups(found):
        return True
    is_lumpy = (found.curves.get("lumpiness", np.zeros(1)) > LUMPY).any()
    return False if found.is_one_cloud and not is_lumpy else None


def shows_groups(found: Measurements) -> bool:
    lumpiness = found.curves.get("lumpiness", np.zeros(len(found.ks)))
    # Clusters that overlap in many dimensions leave no valley, but do leave an elbow.
    at = np.nan_to_num(found.curves["elbow"], nan=-np.inf).argmax()
    bends = found.curves["elbow_ratio"][at] > SHARP_ELBOW and lumpiness[at] > LUMPY / 2
    return bool(found.has_valleys or found.isolation > ISOLATED or bends)


def _entry(found: Measurements, name: str, choice: int | None, asked: slice) -> dict[str, Any]:
    entry = {
        "choice": choice,
        "votes": INDICES[name].votes,
        "sample_size": found.sample_sizes.get(name),
        "values": _listed(found.curves[name][asked]),
    }
    if f"{name}_se" in found.curves:
        entry["standard_errors"] = _listed(found.curves[f"{name}_se"][asked])
    return entry


def _listed(values: np.ndarray) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values.tolist()]


def _cautions(
    outcome: dict[str, Any], found: Measurements, choices: dict[str, int | None], ks: Sequence[int]
) -> list[str]:
    best_k = outcome["best_k"]
    if outcome["has_clusters"] is False:
        return [
            f"The data shows no clusters for k from {ks[0]} to {ks[-1]}: the rows do not thin out "
            "between the centres, and group no more tightly than noise. Any such k only cuts one "
            "cloud into pieces."
        ]
    cautions = []
    if outcome["has_clusters"] is None and found.has_valleys is None:
        cautions.append("The sample is too small to tell whether clusters this many are real.")
    elif outcome["has_clusters"] is None:
        cautions.append(
            "The evidence is weak, as the clusters are not distinct: the rows are lumpier than "
            "noise, but do not thin out between the centres. They form overlapping groups, or one "
            "skewed cloud."
        )
    if len(ks) > 1 and outcome["agreement"] < AGREED and best_k != ks[-1]:
        cautions.append(_disagreement(outcome, ks))
    if best_k == ks[-1]:
        cautions.append(f"k={best_k} is at the upper edge of the range. Try larger values too.")
    elif _share_choosing(choices, ks[-1]) >= SEVERAL:
        cautions.append(f"Several indices choose k={ks[-1]}, the last. Try larger values too.")
    if best_k == ks[0]:
        advice = " Try smaller values too." if best_k > 2 else ""
        cautions.append(f"k={best_k} is at the lower edge of the range.{advice}")
    return cautions


def _disagreement(outcome: dict[str, Any], ks: Sequence[int]) -> str:
    others = {k: share or 0 for k, share in zip(ks, outcome["support"], strict=True)}
    del others[outcome["best_k"]]
    runner_up = max(others, key=lambda k: others[k])
    return (
        f"The indices disagree: k={outcome['best_k']} is the first choice of only "
        f"{outcome['agreement']:.0%} of the votes. Look at k={runner_up} as well."
    )
