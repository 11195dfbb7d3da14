"""Whether a few columns decide the clusters only because their numbers are large."""

import re
from collections.abc import Sequence
from itertools import compress

import numpy as np

from dkm.model import Clusters, Model, Preparation
from dkm.selection.exact_indices import scatter_between

SHARE = 0.9  # of the variance, held by at most...
MOST_COLUMNS = 3  # ...so many columns,
WIDER = 5  # the widest of which has this many times the others' median standard deviation.
# Names such as x0, x1 tell nothing, and coordinates or principal components differ in spread too.
WIDER_UNNAMED = 20
MOST_UNNAMED = 32  # more features that are only numbered are pixels or an embedding
MOST_NAMED = 5_000  # and more named ones are genes or words
_ITEM = re.compile(r"(.*)(?:\[\d+\]|:.+)", re.DOTALL)  # of a list column, or of a cube's variable
_NUMBERED = re.compile(r"(\D*)\d[\d.:T -]*|[a-zA-Z]")


def units_cautions(model: Model, clusters: Clusters, is_grid: bool) -> list[str]:
    """A sentence that names such columns and the remedy, or none."""
    space, k, d = model.space, len(model.centers), model.n_features
    if space.scale is not None or space.spherical or d < 2 or _evens_out(model.preparation):
        return []
    if d > (MOST_NAMED if model.feature_names else MOST_UNNAMED):
        return []
    if model.field and "variable" not in model.field.sizes:  # its cells share a unit
        return []
    names = model.feature_names or tuple(map(str, range(d)))
    if model.preparation.used is not None:
        names = tuple(compress(names, model.preparation.used))
    stems = [stem_of(name) for name in names]
    unnamed = len(set(stems)) == 1
    if unnamed and (is_grid or d > MOST_UNNAMED or _ITEM.fullmatch(names[0])):
        return []
    columns, owners = np.unique(_columns(names, stems), return_inverse=True)
    widths = np.bincount(owners)
    noise = np.square(1e-13 * clusters.means[0]) * clusters.weights.sum()  # a constant's rounding
    squares = np.array([clusters.scatter.sum(axis=0), scatter_between(clusters), noise])
    components, deviation = model.preparation.components, model.preparation.deviation
    if components is not None and deviation is not None:
        squares = np.einsum("ij,jd,jd->id", squares, components, components)
        squares[1] = np.square(deviation) * clusters.weights.sum() - squares[0]
    within, between, floor = (np.bincount(owners, each) for each in squares)
    total = within + between

    order = np.argsort(-total / widths, kind="stable")
    order = order[total[order] > floor[order]]
    shares = np.cumsum(total[order]) / total.sum() if len(order) else np.ones(1)
    count = 1 + int(np.argmax(shares >= SHARE))
    if count > MOST_COLUMNS or count >= len(order):
        return []

    def times_wider(squares: np.ndarray, than: float) -> bool:
        each = squares / widths
        return bool(each[order[0]] > than**2 * np.median(each[order[count:]]))

    # Round clusters that lie far apart along a column are no matter of units. Merely slicing a
    # column into k leaves 1/k² of its variance or more.
    is_parted = within[order[0]] < 0.5 / k**2 * total[order[0]] and not times_wider(within, 3)
    if is_parted or not times_wider(total, WIDER_UNNAMED if unnamed else WIDER):
        return []
    return [_sentence([str(name) for name in columns[order[:count]]], shares[count - 1])]


def _evens_out(preparation: Preparation) -> bool:
    """Or takes the features for counts, which share a unit."""
    is_scaled = preparation.standardize or preparation.whitening is not None
    return bool(preparation.normalize or preparation.log1p or is_scaled)


def stem_of(name: str) -> str:
    """What the names of a series of features share: "emb" for "emb[3]" or "emb3"."""
    found = _ITEM.fullmatch(name) or _NUMBERED.fullmatch(name)
    return found[1] or "" if found else name


def _columns(names: Sequence[str], stems: list[str]) -> list[str]:
    """Each feature's column. A list, or a long series of numbered features, has one unit."""
    _, owners, counts = np.unique(stems, return_inverse=True, return_counts=True)
    return [
        stem if count > MOST_UNNAMED or (count > 1 and _ITEM.fullmatch(name)) else name
        for name, stem, count in zip(names, stems, counts[owners], strict=True)
    ]


def _sentence(names: list[str], share: float) -> str:
    *others, last = (f"feature {name}" if name.isdecimal() else name[:80] for name in names)
    subject = f"{', '.join(others)} and {last} hold" if others else f"{last} holds"
    amount = (
        "over 99.99%" if share > 0.9999 else f"{share:.2%}" if share > 0.999 else f"{share:.1%}"
    )
    return (
        f"Units decide these clusters: {subject} {amount} of the variance, so the other features "
        "hardly count. Unless all are in the same unit, use "
        '--scale standardize (in Python, scale="standardize").'
    )
