"""`dkm.sweep`: the Python front for choosing k."""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from dkm import engine, values
from dkm.errors import InputError
from dkm.estimator import KMeans, from_result, open_for_fit
from dkm.fitting import compile_notice, fitting, running
from dkm.jobs.results import build_results, describe_sweep
from dkm.jobs.saving import axes_of, label_values
from dkm.model import Model
from dkm.selection import SWEEP_TOL, sample_size
from dkm.selection.choice import Candidates, gather
from dkm.selection.plot_data import with_plot_data
from dkm.settings import checked, python_errors
from dkm.source import InputDescription
from dkm.storage.result import Result

MOST_INDEX_ROWS = 10_000


class Sweep:
    """A model for each k, and the choice among them.

    The indices and their vote are worked out when they are first asked for, without the data.

    Attributes
    ----------
    ks : the values of k, rising
    best_k : the k with the most support
    has_clusters : False if any k only cuts one cloud into pieces; None if that is unclear
    cautions : sentences on whatever makes `best_k` doubtful
    indices : each index's value for each of `ks`, by name; NaN where it is undefined
    choices : each index's own choice of k, by name
    summary : what `dkm sweep --json` prints
    """

    def __init__(
        self,
        results: list[Result],
        candidates: Candidates,
        description: InputDescription,
        label: Callable[[Model], Any],
    ) -> None:
        self.ks = tuple(candidates.ks)
        self._results = dict(zip(self.ks, results, strict=True))
        self._candidates = candidates
        self._label = label
        self._description = description
        self._labels: dict[int, Any] = {}  # those that a pickle keeps

    @cached_property
    def summary(self) -> dict[str, Any]:
        with compile_notice():
            choice = self._candidates.choose()
        return describe_sweep(choice, list(self._results.values()))

    @property
    def best_k(self) -> int:
        return self.summary["best_k"]

    @property
    def has_clusters(self) -> bool | None:
        return self.summary["has_clusters"]

    @property
    def cautions(self) -> list[str]:
        return self.summary["cautions"]

    @property
    def indices(self) -> dict[str, np.ndarray]:
        indices = self.summary["indices"].items()
        return {name: np.array(index["values"], float) for name, index in indices}

    @property
    def choices(self) -> dict[str, int]:
        indices = self.summary["indices"].items()
        return {name: index["choice"] for name, index in indices if index["choice"]}

    def model(self, k: int | None = None) -> KMeans:
        """The fitted estimator for `k`, by default the best. Its `labels_` are found now."""
        k = self.best_k if k is None else k
        if k not in self._results:
            raise InputError(
                f"There is no model for k={k}, only for {', '.join(map(str, self.ks))}."
            )
        labels = self._labels_for(k)
        labels = None if labels is None else labels.astype(np.int32, copy=k in self._labels)
        result = replace(self._results[k], labels=labels, dims=self._description.dims)
        return from_result(result, self._description)

    def _labels_for(self, k: int) -> Any:
        if k in self._labels:
            return self._labels[k]
        return self._label(self._results[k].fit.model)

    @property
    def result_(self) -> Result:
        """The best model's result, together with the vote: what a report shows."""
        return replace(self.model().result_, sweep=self.summary)

    def plot(self, name: str, k: int | None = None) -> Any:
        """One of the report's plots, by name. With `k`, a plot of that model."""
        from dkm.report import plot

        return plot(self, name, k=k)

    @python_errors()
    def report(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write what `dkm report` writes."""
        from dkm.report import write_report

        write_report(self, path, overwrite=overwrite)

    def __getstate__(self) -> dict[str, Any]:
        """The vote, the plots' data and each model's labels, in place of the input."""
        self._results = dict(zip(self.ks, with_plot_data(*self._results.values()), strict=True))
        for k, result in self._results.items():
            if k not in self._labels:
                labels = label_values(partial(self._labels_for, k), result)
                if labels is None:
                    break
                is_numpy = isinstance(labels, np.ndarray)
                self._labels[k] = labels.astype(np.min_scalar_type(-k)) if is_numpy else labels
        dims = self._description.dims
        axes = axes_of(replace(result, dims=dims), self._description)
        kept = {"ks": self.ks, "summary": self.summary, "_results": self._results}
        return kept | {"_labels": dict.fromkeys(self.ks) | self._labels, "_description": axes}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A sweep never changes, and unlike a pickle, a copy keeps its input."""
        return self

    def __copy__(self) -> Self:
        return self

    def __repr__(self) -> str:
        figures = f"best_k={self.best_k}, has_clusters={self.has_clusters}"
        return "\n".join([f"Sweep({figures})", *self.cautions])

    def _repr_html_(self) -> str:
        from dkm.report import notebook_html

        return notebook_html(replace(self._results[self.best_k], sweep=self.summary))


@python_errors()
def sweep(
    X: Any,
    k: Any = range(2, 11),
    *,
    sample_weight: Any = None,
    tol: float = SWEEP_TOL,
    random_state: Any = 0,
    index_rows: int | None = None,
    **parameters: Any,
) -> Sweep:
    """Fit several values of k, which share their reads of `X`, and recommend one.

    Parameters
    ----------
    X, sample_weight : as for `KMeans.fit`
    k : integers, or text as on the command line: "2:10" (both ends), "2:50:4" or "4,8,16"
    index_rows : the sample for the silhouette and the other pairwise indices, by default about
        2,000 rows and at most 10,000. It takes 8 bytes for each pair.
    tol, random_state, **parameters : those of `KMeans`, but for `n_clusters`
    """
    started = time.perf_counter()
    ks = checked(values.Counts(), k, "k")
    if "n_clusters" in parameters:
        raise InputError("A sweep takes its numbers of clusters as k, not as n_clusters.")
    estimator = KMeans(tol=tol, random_state=random_state, **parameters)
    with running(estimator, fits=True):
        source, given = open_for_fit(estimator, X, sample_weight)
        index_rows = _checked_rows(index_rows, given.memory)
        with fitting(estimator, X, source, given, ks, command="sweep") as run:
            data, fits, given = run.data, run.fits, run.given
            clusters = engine.describe(data, [fit.model for fit in fits])
            sample = engine.sample(data, index_rows or sample_size(ks[-1], data.source.n_features))
            candidates = gather(data, fits, clusters, sample, given.seed)
    results = build_results(
        data, fits, clusters, sample, given, started, resumed_from=run.resumed_from
    )
    return Sweep(results, candidates, source.description, engine.labeller(data))


def _checked_rows(rows: int | None, memory: int | None) -> int | None:
    if rows is None:
        return None
    rows = checked(values.Count(least=2), rows, "index_rows")
    if rows > MOST_INDEX_ROWS:
        raise InputError(f"index_rows must be at most {MOST_INDEX_ROWS:,}, not {rows:,}.")
    if memory is not None and 8 * rows**2 > memory:
        raise InputError(
            f"index_rows={rows:,} needs {8 * rows**2 / 1e6:,.0f} MB, which is over memory."
        )
    return rows
