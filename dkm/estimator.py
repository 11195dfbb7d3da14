"""The scikit-learn front."""

import copy
import os
import time
from dataclasses import replace
from typing import Any, Self

import numpy as np
from dask import is_dask_collection
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    ClusterMixin,
    TransformerMixin,
)
from sklearn.utils._set_output import _get_output_config
from sklearn.utils.validation import check_is_fitted

from dkm import engine, values
from dkm.engine.fitting import masses_of
from dkm.errors import InputError
from dkm.fitting import fitting, labelled_result, rows_for_plots, running
from dkm.jobs.identity import restored
from dkm.jobs.matching import given_centers, open_for_model
from dkm.jobs.results import given_result
from dkm.jobs.saving import axes_of, label_values, save_result
from dkm.model import Fit, Model
from dkm.parameters import (
    PARAMETERS,
    as_data,
    seed_of,
    settings_of,
    weight_array,
    with_start,
)
from dkm.readers import as_paths, open_source
from dkm.readers.objects import is_instance
from dkm.selection.plot_data import with_plot_data
from dkm.settings import SEEDINGS, Settings, checked, python_errors
from dkm.source import InputDescription, Source
from dkm.storage.location import is_url, redact
from dkm.storage.result import Result
from dkm.storage.result_reading import read_result

_OF_COMPONENTS = "components_", "explained_variance_", "explained_variance_ratio_"


class KMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """Exact, repeatable k-means for data of any size.

    `X` may be a NumPy, Dask, Zarr or xarray array, a data frame, a sparse matrix, or paths or
    URLs. With a `distributed.Client` active the work runs on its cluster.

    Parameters
    ----------
    n_clusters : int
    algorithm : "lloyd", "macqueen" or "hartigan-wong". "elkan" and "full" are Lloyd's too.
    init : "auto", "forgy", "random-partition", "k-means++", "k-means||", a (k, d) array, or the
        path of a .npy or CSV file or of a result. Cluster j is the one that started at `init[j]`.
        Also "random", which is Forgy's, or a function of (X, n_clusters, random_state).
    metric : "euclidean", "cosine", "correlation" or "manhattan"
    normalize : None, or the sum that each row is first scaled to
    log1p : bool. Then take log(1 + x) of each value.
    scale : None, "center" or "standardize"
    pca : None, or how many leading principal components to cluster on
    whiten : bool. Give each component unit variance.
    missing : "error", "skip", "interpolate" or "mean". Skipped rows are labelled -1.
    max_skipped : None, or the most rows that may be skipped: a count, or a share such as "1%"
    match : "name" or "position". How features are paired with the model's, or with `init`'s.
    size_min, size_max : None, or bounds on the rows in each cluster of `labels_`: a count, or a
        multiple of the mean size such as "1.05x". `predict` leans the same way, but keeps no bound.
    n_init : int or "auto". Starts to try; the best is kept. "auto" is 10 for "random" or a
        function, and otherwise 1.
    oversampling_factor, init_max_iter : the rows in a round of "k-means||", if more than 2k, and
        its rounds, if fewer than 5
    max_iter : int
    tol : float or None. Stop when an iteration lowers the objective by less than this fraction.
        None is 1e-5, or more after the default start for large k.
    random_state : int, RandomState, Generator or None. An int acts as `--seed` does.
    memory : int, str or None. The budget per process, such as "2GB".
    scratch : a local folder for rows that do not fit the budget, "none", or None for the default.
    sample : int, float or None. Train on this many rows, or this share of them, and label all.
    columns, exclude, stack, id_column, feature_dim, nodata : as on the command line
    metadata : paths or a frame: a table with a row for each row of `X`, for IDs and weights
    verbose : int or bool. Show progress, as the command line does.
    checkpoint : a folder, or None. After a kill, the same call of `fit` resumes from it.
    n_jobs : int or None. The most threads, where there is no cluster.
    copy_x, precompute_distances : ignored. `X` is never changed.

    Attributes
    ----------
    cluster_centers_ : (k, d) float64, in the data's units; unit vectors for cosine and correlation.
        They follow `normalize` and `log1p`. With `pca` they are the clusters' means.
    components_ : (pca, d), with `explained_variance_` and `explained_variance_ratio_`
    labels_ : shaped like `X` without its feature axis; NumPy for data in memory, otherwise Dask
    inertia_ : the objective of the final centres on every row
    n_iter_, converged_, n_features_in_, feature_names_in_
    result_ : the per-cluster figures and the summary, which `save` stores
    """

    result_: Result
    _description: InputDescription | None

    def __init__(
        self,
        n_clusters: int = 8,
        init: Any = Settings.init,
        *,
        algorithm: str = Settings.algorithm,
        metric: str = Settings.metric,
        normalize: float | None = None,
        log1p: bool = False,
        scale: str | None = None,
        pca: int | None = None,
        whiten: bool = False,
        missing: str = "error",
        size_min: int | str | None = None,
        size_max: int | str | None = None,
        n_init: int | str = "auto",
        oversampling_factor: float | None = None,
        init_max_iter: int | None = None,
        max_iter: int = Settings.max_iter,
        tol: float | None = Settings.tol,
        random_state: Any = None,
        memory: int | str | None = None,
        scratch: str | os.PathLike[str] | None = None,
        sample: int | float | None = None,
        columns: Any = None,
        exclude: Any = None,
        stack: bool = False,
        metadata: Any = None,
        id_column: str | None = None,
        feature_dim: Any = None,
        nodata: float | None = None,
        max_skipped: int | float | str | None = None,
        match: str = Settings.match,
        verbose: int = 0,
        checkpoint: str | os.PathLike[str] | None = None,
        n_jobs: int | None = None,
        copy_x: bool = True,
        precompute_distances: bool | str = "auto",
    ) -> None:
        self.n_clusters = n_clusters
        self.algorithm = algorithm
        self.init = init
        self.metric = metric
        self.normalize = normalize
        self.log1p = log1p
        self.scale = scale
        self.pca = pca
        self.whiten = whiten
        self.missing = missing
        self.size_min = size_min
        self.size_max = size_max
        self.n_init = n_init
        self.oversampling_factor = oversampling_factor
        self.init_max_iter = init_max_iter
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.memory = memory
        self.scratch = scratch
        self.sample = sample
        self.columns = columns
        self.exclude = exclude
        self.stack = stack
        self.metadata = metadata
        self.id_column = id_column
        self.feature_dim = feature_dim
        self.nodata = nodata
        self.max_skipped = max_skipped
        self.match = match
        self.verbose = verbose
        self.checkpoint = checkpoint
        self.n_jobs = n_jobs
        self.copy_x = copy_x
        self.precompute_distances = precompute_distances

    @classmethod
    @python_errors()
    def from_centers(cls, centers: Any, *, metric: str = Settings.metric, **options: Any) -> Self:
        """A fitted model from (k, d) centres: an array, a frame, or a .npy or CSV file.

        `options` are other parameters, such as `missing`. `fit` would start from these centres.
        """
        if fixed := [
            name for name in ("n_clusters", "init", "scale", "pca", "whiten") if name in options
        ]:
            raise InputError(f"from_centers takes no {fixed[0]}: the centres are used as given.")
        settings = cls(metric=metric, **options)._settings(None, 0)
        init, names = given_centers(centers, settings)
        model = engine.given_model(init, metric, names)
        steps = replace(model.preparation, normalize=settings.normalize, log1p=settings.log1p)
        model = replace(model, preparation=steps)
        start = init if names is None else centers
        estimator = cls(len(init), init=start, metric=metric, **options)
        return estimator._adopt(given_result(model, replace(settings, init=init)), None)

    @python_errors()
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Cluster `X`. `sample_weight` is one weight per row, or the name of a column of them."""
        started = time.perf_counter()
        k = self._k()
        with running(self, fits=True):
            source, given = open_for_fit(self, X, sample_weight)
            rows = rows_for_plots(given.pca or source.n_features, k)
            with fitting(self, X, source, given, [k], sample_rows=rows) as run:
                origin = {"start": run.start, "resumed_from": run.resumed_from}
                result = labelled_result(run.data, run.fits[0], run.given, started, **origin)
        return self._adopt(result, source.description)

    @python_errors()
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Move the centres towards one more batch. `labels_` and `inertia_` are that batch's."""
        started = time.perf_counter()
        k, earlier = self._k(), getattr(self, "result_", None)
        if earlier is None:
            source, given = open_for_fit(self, X, sample_weight)
            settings = with_start(self.init, given, source, [k])
            model, seen, history = None, None, np.empty(0)
        else:
            source, given = self._open(X, sample_weight)
            settings, model, history = given, self._fitted().fit.model, earlier.fit.objectives
            seen = (
                masses_of(earlier.clusters, model.space) if earlier.seen is None else earlier.seen
            )
            if len(seen) != k:
                raise InputError(f"n_clusters is {k}, but the model so far has {len(seen)}.")
        if settings.bounds_sizes or (model and model.prices):
            raise InputError("partial_fit cannot keep size bounds: they need all rows at once.")
        if settings.metric == "manhattan":
            raise InputError(
                "partial_fit cannot use the manhattan metric: medians need all rows at once."
            )
        opening = engine.open_dataset(source, settings, [k], model=model)
        with running(self), opening as data:
            model, seen = engine.partial_fit(data, settings, k, model, seen)
            fit = Fit(model, len(history) + 1, "max_iter", history)
            result = labelled_result(data, fit, given, started)
        fit = replace(result.fit, objectives=np.append(history, result.clusters.inertia))
        return self._adopt(replace(result, fit=fit, seen=seen), source.description)

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        return self.fit(X, sample_weight=sample_weight).labels_

    @python_errors()
    def predict(self, X: Any) -> Any:
        """The nearest centre of each row. Named features are matched by name.

        Data that is unlike the fit's gets a warning from the logger "dkm".
        """
        source, settings = self._open(X)
        with running(self):
            model = self._model()
            fitted = self.result_.clusters if model is self.result_.fit.model else None
            return engine.predict(source, model, settings, fitted)

    @python_errors()
    def nearest(self, X: Any, n: int) -> Any:
        """The `n` nearest centres of each row, on a last axis. The first is `predict`'s."""
        count = int(checked(values.Count(), n, "The number of nearest centres"))
        source, settings = self._open(X)
        with running(self):
            return engine.nearest(source, self._model(), settings, count)

    @python_errors()
    def transform(self, X: Any) -> Any:
        """The distance from each row to every centre."""
        source, settings = self._open(X)
        with running(self):
            distances = engine.transform(source, self._model(), settings)
        if _get_output_config("transform", self)["dense"] != "default":
            return np.asarray(distances)  # `set_output` makes a frame in memory
        if is_instance(X, "dask.array", "Array") and X.ndim == 2 and 0 in X.chunks[0]:
            # dask-ml leaves out the empty chunks here.
            return distances.blocks[np.flatnonzero(distances.chunks[0]).tolist()]
        return distances

    @python_errors()
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The negative of the objective on `X`."""
        source, settings = self._open(X, sample_weight)
        with source, running(self):
            return -float(engine.label(source, self._model(), settings, None).inertia)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a result, which `load_model`, `dkm predict` and `dkm report` read."""
        save_result(self._fitted(), self._description, path, overwrite)

    def plot(self, name: str) -> Any:
        """One of the report's plots, by name."""
        from dkm.report import plot

        return plot(self._fitted(), name)

    @python_errors()
    def report(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write what `dkm report` writes."""
        from dkm.report import write_report

        write_report(self._fitted(), path, overwrite=overwrite)

    def _html_repr(self) -> str:
        """What scikit-learn shows in a notebook."""
        if not self.__sklearn_is_fitted__() or not self.result_.clusters.counts.any():
            return str(super()._html_repr())
        from dkm.report import notebook_html

        return notebook_html(self.result_)

    def __getstate__(self) -> dict[str, Any]:
        """No input rows, IDs or credentials. Lazy labels are computed, once."""
        state = dict(super().__getstate__())
        for name in ("init", "checkpoint"):
            if isinstance(state[name], str) and is_url(state[name]):
                state[name] = redact(state[name])
        if not self.__sklearn_is_fitted__():
            return state
        paths = as_paths(self.metadata)
        state["metadata"] = paths and list(map(redact, paths))
        (result,) = with_plot_data(self.result_)
        self.result_ = state["result_"] = result
        # Users delete labels_ to get a small pickle, or put values of their own there.
        own = state.pop("labels_", None)
        labels = None if own is None else label_values(lambda: result.labels, result)
        if not is_dask_collection(own) and own is not None:
            state["labels_"] = own
        elif labels is not None:
            self.labels_ = state["labels_"] = (
                labels if own is result.labels else label_values(lambda: own, result)
            )
        if labels is None:
            return state | {"_description": InputDescription(dims=result.dims)}
        self.result_ = replace(result, labels=labels)
        return state | {"_labels": labels, "_description": axes_of(result, self._description)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_labels" in state:
            state["result_"] = replace(state["result_"], labels=state.pop("_labels"))
        super().__setstate__(state)

    def __copy__(self) -> Self:
        """Unlike a pickle, a copy stays in this process, and keeps its input."""
        copied = object.__new__(type(self))
        copied.__dict__.update(self.__dict__)
        return copied

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copied = memo[id(self)] = copy.copy(self)
        for name, value in vars(self).items():
            if name not in ("result_", "_description") and not is_dask_collection(value):
                setattr(copied, name, copy.deepcopy(value, memo))  # those above never change
        return copied

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.missing != "error"
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "result_")

    def _k(self) -> int:
        return int(checked(values.Count(), self.n_clusters, "n_clusters"))

    def _settings(self, sample_weight: Any, seed: int) -> Settings:
        named = sample_weight if weight_array(sample_weight) is None else None
        return settings_of({name: getattr(self, name) for name in PARAMETERS}, seed, named)

    def _open(self, X: Any, sample_weight: Any = None) -> tuple[Source, Settings]:
        """Open data for the fitted model, which knows its own features."""
        check_is_fitted(self)
        result = self.result_
        settings = self._settings(sample_weight, result.settings["seed"])
        changed = settings.feature_dim != restored(result.settings)["feature_dim"]
        reading = Settings(
            weights=settings.weights,
            feature_dim=settings.feature_dim if changed else None,
            exclude=None if result.settings.get("exclude") else settings.exclude,
            stack=settings.stack and not result.settings.get("stack"),
            metadata=settings.metadata if settings.weights else None,
            nodata=settings.nodata,
            missing=settings.missing,
            match=settings.match,
            memory=settings.memory,
        )
        weights = weight_array(sample_weight)
        return open_for_model(as_data(X), reading, result, weights=weights), settings

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def _model(self) -> Model:
        """With the centres as they are now, which users may have reordered or replaced."""
        model = self.result_.fit.model
        if np.array_equal(self.cluster_centers_, model.cluster_centers, equal_nan=True):
            return model
        if model.prices:
            raise InputError(
                "cluster_centers_ was changed, but the size bounds were met with the fit's own. "
                "Fit again with them as init."
            )
        centers = checked(values.Start(), np.asarray(self.cluster_centers_), "cluster_centers_")
        if not len(centers) or centers.shape[1] != model.n_features:
            raise InputError(
                f"cluster_centers_ must be k x {model.n_features}, not of shape {centers.shape}."
            )
        return engine.with_centers(model, centers)

    def _fitted(self) -> Result:
        check_is_fitted(self)
        if self._model() is not self.result_.fit.model:
            raise InputError(
                "cluster_centers_ was changed after the fit, so the labels and the clusters' "
                "figures no longer belong to them. For those, fit again with them as init."
            )
        return self.result_

    def _adopt(self, result: Result, description: InputDescription | None) -> Self:
        model = result.fit.model
        self.result_, self._description = result, description
        self.cluster_centers_ = model.cluster_centers.copy()
        self.n_features_in_ = model.n_features
        self.labels_ = result.labels
        if result.labels is None:
            del self.labels_
        self.inertia_ = float(result.clusters.inertia)
        self.n_iter_, self.converged_ = int(result.fit.n_iter), result.fit.converged
        for name in ("feature_names_in_", *_OF_COMPONENTS):
            self.__dict__.pop(name, None)
        if (found := model.preparation).components is not None:
            self.components_ = np.nan_to_num(found.for_input(found.components))
            self.explained_variance_ = np.array(found.variances)
            self.explained_variance_ratio_ = found.variance_shares
        if model.feature_names is not None:
            self.feature_names_in_ = np.array(model.feature_names, dtype=object)
        return self


def load_model(path: str | os.PathLike[str], k: int | None = None) -> KMeans:
    """The fitted model in a result. Of a sweep's models, that for `k`, or else the best."""
    return from_result(read_result(path, k))


def from_result(result: Result, description: InputDescription | None = None) -> KMeans:
    """A fitted estimator. `description` is that of the labelled rows, unless they are stored."""
    stored = restored(result.settings)
    parameters = {name: stored[name] for name in PARAMETERS if name in stored}
    if parameters["init"] not in SEEDINGS:  # the start itself is not kept
        parameters |= {"init": result.fit.model.cluster_centers, "n_init": 1}
    if parameters["n_init"] == 1:
        del parameters["n_init"]  # the default comes to the same
    estimator = KMeans(len(result.clusters.counts), random_state=stored["seed"], **parameters)
    return estimator._adopt(result, description)


def open_for_fit(estimator: KMeans, X: Any, sample_weight: Any) -> tuple[Source, Settings]:
    settings = estimator._settings(sample_weight, seed_of(estimator.random_state))
    return open_source(as_data(X), settings, weights=weight_array(sample_weight)), settings
