"""Learn what a fit does about missing values, and put what it did into words."""

from dataclasses import replace
from typing import Any

import numpy as np

from dkm.errors import InputError
from dkm.model import AS_READ, Preparation
from dkm.passes.gaps import Gaps
from dkm.passes.known import FindKnown, Known
from dkm.passes.reading import Reading
from dkm.passes.runner import Runner
from dkm.settings import Settings
from dkm.source import Source

_MOST_BLAMED = 5


def are_learned(source: Source, settings: Settings) -> bool:
    """Whether a fit begins with a pass for its gaps."""
    return settings.missing == "mean" or bool(source.description.field and source.dtype.kind == "f")


def expected(source: Source, settings: Settings, preparation: Preparation) -> Preparation:
    """One that takes no less memory than what `learn` will find."""
    if preparation.fills or preparation.used is not None or not are_learned(source, settings):
        return preparation
    fill = np.zeros(source.n_features) if settings.missing == "mean" else None
    return replace(preparation, used=np.ones(source.n_features, bool), fill=fill)


def learn(runner: Runner, settings: Settings, reading: Reading) -> Reading:
    """With the features that are known somewhere, and their means if the job needs them."""
    source, with_means = runner.source, settings.missing == "mean"
    as_read = replace(reading, preparation=AS_READ, needs_direction=False, stash=0.0)
    as_read = replace(as_read, check=False, keeps_gaps=True, counts_gaps=False)
    known: Known = runner.run(as_read, {0: FindKnown(as_read, with_means)})[0]
    if not (used := known.counts > 0).any():
        raise InputError(f"All {source.n_rows:,} rows have a missing value in every feature.")
    fill = known.means()[used] if with_means else None
    if fill is not None and np.isnan(fill).any():
        name = _name(source, np.flatnonzero(used)[np.isnan(fill).argmax()])
        raise InputError(f"{name} has no mean: all weights are zero where it is known.")
    preparation = replace(reading.preparation, used=None if used.all() else used, fill=fill)
    return replace(reading, preparation=preparation)


def _name(source: Source, feature: int) -> str:
    return repr(source.feature_names[feature]) if source.feature_names else f"feature {feature}"


def _listed(names: list[str], count: int) -> str:
    return ", ".join(names) + (f" and {count - len(names):,} more" if count > len(names) else "")


def blame(source: Source, preparation: Preparation, gaps: Gaps, is_fit: bool = True) -> str:
    """Sentences on why rows were skipped and what would keep them, each with a space before it."""
    n, lacking = source.n_rows, np.atleast_1d(gaps.by_feature)
    empty = f" {gaps.empty_rows:,} rows have no value at all." if gaps.empty_rows else ""
    if not (count := int(np.count_nonzero(lacking > gaps.empty_rows))):
        return empty
    features = (
        np.arange(len(lacking)) if preparation.used is None else preparation.used.nonzero()[0]
    )
    worst = np.argsort(-lacking, kind="stable")[: min(count, _MOST_BLAMED)]
    names = [f"{_name(source, features[j])} ({lacking[j] / n:.1%})" for j in worst]
    remedy = "Fill gaps with --missing interpolate or --missing mean"
    if preparation.fills:
        remedy = "Interpolation needs a known value in each series. Use --missing mean"
    elif source.description.field:
        remedy = "Fill gaps with --missing mean"
    remedy += ", or leave features out with --exclude."
    if not is_fit:  # the model has no means, and needs all its features
        can_interpolate = not (preparation.fills or source.description.field)
        remedy = "Fill gaps with --missing interpolate, or fit" if can_interpolate else "Fit"
        remedy += " the model again with --missing mean, or with --exclude for these features."
    return f" Most often missing: {_listed(names, count)}.{empty} {remedy}"


def check_skipped(
    runner: Runner, settings: Settings, reading: Reading, n_usable: int, k: int = 0
) -> None:
    """Without `k`, the rows are for a model that is fitted already."""
    n = runner.source.n_rows
    cause = blame(runner.source, reading.preparation, runner.gaps, is_fit=k > 0)
    settings.check_skipped(n - n_usable, n, cause)
    if n_usable < min(k, n / 2):
        raise InputError(
            f"k={k} is more than the {n_usable:,} rows that are not skipped as missing.{cause}"
        )


def describe_gaps(
    source: Source, preparation: Preparation, gaps: Gaps, n_skipped: int, is_fit: bool = True
) -> dict[str, Any]:
    """The summary's figures, and its "notes"."""
    figures: dict[str, Any] = {}
    notes = []
    if preparation.used is not None:
        unused = np.flatnonzero(~preparation.used)
        names = _listed([_name(source, j) for j in unused[:3]], len(unused))
        notes.append(
            f"Missing in every row of the fit, so left out and NaN in the centres: {names}."
        )
        figures["n_always_missing"] = len(unused)
    if preparation.fills:
        figures |= {"n_filled": gaps.filled_values, "n_rows_filled": gaps.filled_rows}
        width = source.n_features - figures.get("n_always_missing", 0)
        share = gaps.filled_values / max(1, width * (source.n_rows - n_skipped))
        how = "by interpolation" if preparation.fill is None else "with their features' means"
        notes.append(
            f"Filled {gaps.filled_values:,} missing values in {gaps.filled_rows:,} rows {how}: "
            f"{share:.1%} of the values used."
        )
    if 2 * n_skipped > source.n_rows and (cause := blame(source, preparation, gaps, is_fit)):
        notes.append(f"Most rows are skipped.{cause}")
    return figures | {"notes": notes}
