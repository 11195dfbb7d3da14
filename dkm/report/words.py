"""Numbers, names and clusters in plain words."""

import math
from typing import NamedTuple

import numpy as np

from dkm.report.portrait import Portrait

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


def traits(portrait: Portrait, cluster: int) -> list[Trait]:
    """The features whose means in a cluster are farthest from those of all rows."""
    contrasts, space = portrait.contrasts[cluster], portrait.model.space
    means, overall = space.to_data_units(
        np.array([portrait.clusters.means[cluster], portrait.whole.means[0]])
    )
    found = []
    for feature in np.argsort(-np.abs(contrasts), kind="stable")[:MOST_TRAITS]:
        degrees = [word for least, word in _DEGREES if abs(contrasts[feature]) >= least]
        if degrees:
            step = abs(means[feature] - overall[feature])
            found.append(
                Trait(
                    degrees[0] + ("high" if contrasts[feature] > 0 else "low"),
                    shortened(portrait.feature_name(feature)),
                    number(means[feature], step),
                    number(overall[feature], step),
                )
            )
    return found


def exemplars(portrait: Portrait, cluster: int) -> list[str]:
    """The rows nearest a centre: their IDs, their places in a cube, or their numbers."""
    result = portrait.result
    rows = [row for row in result.clusters.exemplars[cluster, :MOST_EXEMPLARS] if row >= 0]
    if result.exemplar_ids is not None:
        return [shortened(str(name), 40) for name in result.exemplar_ids[cluster, : len(rows)]]
    if portrait.is_cube:
        places = (np.unravel_index(row, result.labels.shape) for row in rows)
        return [f"({', '.join(map(str, place))})" for place in places]
    return [str(row) for row in rows]


def exemplar_wording(portrait: Portrait) -> str:
    result = portrait.result
    if result.exemplar_ids is not None:
        return "by ID"
    if portrait.is_cube:
        return f"by ({', '.join(shortened(dim, 20) for dim in result.dims)}) index"
    return "by index, from 0"
