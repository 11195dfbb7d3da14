"""scikit-learn's and dask-ml's parameters and arguments, in dkm's terms."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.utils.validation import check_array, check_random_state

from dkm import engine, values
from dkm.boxes import whole
from dkm.errors import InputError
from dkm.jobs.matching import load_start
from dkm.readers import as_paths
from dkm.settings import Settings, checked
from dkm.source import Source

PARAMETERS = [name for name in Settings.names() if name not in ("seed", "weights")]
_ALIASES = {
    "algorithm": {"elkan": "lloyd", "full": "lloyd", "auto": "lloyd"},
    "init": {"random": "forgy"},
}
_RANDOM_STARTS = 10


def settings_of(parameters: dict[str, Any], seed: int, weights: Any) -> Settings:
    """A callable init stands as Forgy's until `called_starts` has the data to call it with."""
    init, n_init = parameters["init"], parameters["n_init"]
    is_random = callable(init) or (isinstance(init, str) and init == "random")
    changes: dict[str, Any] = {"init": "forgy"} if callable(init) else {}
    if isinstance(n_init, str) and n_init == "auto":
        changes["n_init"] = _RANDOM_STARTS if is_random else 1
    for name, aliases in _ALIASES.items():
        if isinstance(value := parameters[name], str):
            changes[name] = aliases.get(value, value)
    return Settings(**parameters | changes, seed=seed, weights=weights)


def seed_of(random_state: Any) -> int:
    if isinstance(random_state, Integral):
        return int(checked(values.Count(least=0), random_state, "random_state"))
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31))
    return int(check_random_state(random_state).randint(2**31))


def threads_of(n_jobs: Any) -> int | None:
    """As joblib counts them: -1 is every core, and -2 all but one."""
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise InputError(f"n_jobs must be None, or a whole number other than 0, not {n_jobs!r}.")
    return None if n_jobs is None else int(n_jobs)


def as_data(X: Any) -> Any:
    """Leave lists, and arrays that hold no rows of numbers, to scikit-learn's own checks."""
    if isinstance(X, np.ndarray):
        holds_numbers = X.dtype.kind in "biufV"  # bfloat16 is of the last kind
        ready = bool(X.dtype.names) or (X.ndim > 1 and X.size > 0 and holds_numbers)
    elif hasattr(X, "__array__"):
        # An xarray Dataset has no shape, nor has a column of Arrow's.
        ready = hasattr(X, "shape") or isinstance(X, Mapping) or hasattr(X, "null_count")
    else:
        ready = not isinstance(X, list | tuple) or as_paths(X) is not None
    return X if ready else check_array(X, ensure_all_finite=False, allow_nd=True)


def weight_array(sample_weight: Any) -> Any:
    return None if isinstance(sample_weight, str | os.PathLike) else sample_weight


def with_start(init: Any, settings: Settings, source: Source, ks: Sequence[int]) -> Settings:
    """The settings as the engine takes them. `init` is the parameter as it was given."""
    if callable(init):
        return replace(settings, init=_called_starts(init, settings, source, ks))
    settings = load_start(settings, source, ks)
    if settings.n_init > 1 and not isinstance(settings.init, str):
        warnings.warn(
            "Explicit initial center position passed: performing only one init in KMeans instead "
            f"of n_init={settings.n_init}.",  # the words that scikit-learn's users filter by
            RuntimeWarning,
            stacklevel=8,
        )
    return settings


def _called_starts(
    init: Callable[..., Any], settings: Settings, source: Source, ks: Sequence[int]
) -> values.Starts:
    rows, starts = _rows_to_start_from(settings, source, max(ks)), values.Starts()
    for k in ks:
        random = np.random.RandomState(settings.seed % 2**32)
        given = (
            np.array(_dense(init(rows, k, random_state=random))) for _ in range(settings.n_init)
        )
        starts[k] = [load_start(replace(settings, init=each), source, [k]).init for each in given]
    return starts


def _dense(centers: Any) -> Any:
    return centers.toarray() if hasattr(centers, "toarray") else centers


def _rows_to_start_from(settings: Settings, source: Source, k: int) -> Any:
    """In the units of given centres. The caller's own rows must not be written to."""
    is_as_given = settings.missing == "error" and not source.declares_nodata
    if source.in_memory and is_as_given and not (settings.normalize or settings.log1p):
        rows = source.read(whole(source.shape)).rows
    else:
        plain = replace(settings, scale=None, pca=None, whiten=False, sample=None, n_init=1)
        with engine.open_dataset(source, plain, [k]) as data:
            rows = data.sample.take(np.argsort(data.sample.index)).values
    if source.sparse:
        return rows.copy()
    rows = rows.view()
    rows.flags.writeable = False
    return rows
