"""Apply a finished model to rows: labels and distances, written by workers or handed back."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dkm.engine import components, gaps, memory
from dkm.engine.describing import describe
from dkm.engine.outputs import RowOutput, distances_to, labels_by, lazily, nearest_by
from dkm.errors import InputError
from dkm.kernels.inspection import FaultyRowsError
from dkm.kernels.sums.exact import to_float
from dkm.model import Clusters, Model
from dkm.passes.base import laid_out
from dkm.passes.dataset import Dataset, format_fingerprint
from dkm.passes.labelling import ArraySink, Sink, WriteOutput
from dkm.passes.likeness import Baseline, LabelAndProbe, Watch
from dkm.passes.prepared import prepared
from dkm.passes.reading import Reading, on_trust, reading_for
from dkm.passes.runner import Runner
from dkm.polling import Pool
from dkm.runtime.machines import active_client, find_machines
from dkm.runtime.plan import Demand, Plan, make_plan
from dkm.settings import Settings
from dkm.source import Source

MOST_NEAREST = 4096  # a row's time grows with the square of their number


@dataclass(frozen=True)
class Labelled:
    n_rows: int
    n_skipped: int
    inertia: float
    counts: np.ndarray
    store_reads: float
    fingerprint: str
    gaps: dict[str, Any]  # for the summary
    cautions: list[str]


def _demand(source: Source, model: Model, settings: Settings) -> Demand:
    k, d = len(model.centers), model.n_features
    if source.n_features != d:
        raise InputError(f"The data has {source.n_features} features, but the model has {d}.")
    preparation = reading_for(source, settings, model).preparation
    demand = memory.to_label(prepared(source, preparation), k)
    return components.with_room(demand, source, preparation, None, 0)


def label(
    source: Source,
    model: Model,
    settings: Settings,
    make_sink: Callable[[tuple[int, ...]], Sink] | None = None,
    fitted: Clusters | None = None,
    n_nearest: int = 0,
) -> Labelled:
    """Label all rows in one read. `make_sink` is given the shape of the blocks that it will get.

    The rows are compared with those of the `fitted` clusters. `n_nearest` is the sink's.
    """
    baseline = Baseline.of(model, fitted, source.n_rows)
    demand = memory.with_nearest(_demand(source, model, settings), n_nearest)
    with closing(Runner(source, demand, settings.memory)) as runner:
        sink = make_sink(runner.plan.block_shape) if make_sink else None
        reading = replace(reading_for(source, settings, model), counts_gaps=True)
        centers, prices = laid_out(model.centers), model.for_new_rows().prices
        labelling = LabelAndProbe(centers, sink, sink is not None, baseline, prices=prices)
        totals, probes = runner.run(reading, {0: labelling})[0]
    n_rows = int(totals.counts.sum())
    gaps.check_skipped(runner, settings, reading, n_rows)
    return Labelled(
        n_rows,
        source.n_rows - n_rows,
        to_float(totals.total_cost) * model.space.cost_scale,
        totals.counts,
        runner.store_reads,
        format_fingerprint(source, totals.fingerprint),
        gaps.describe_gaps(
            source, reading.preparation, runner.gaps, source.n_rows - n_rows, is_fit=False
        ),
        baseline.cautions(probes) if baseline else [],
    )


def labeller(data: Dataset) -> Callable[[Model], Any]:
    """Labels these very rows later on, or raises if they have changed by then."""
    return partial(_label_again, data.input, data.runner.plan, data.reading, data.runner.checksums)


def _label_again(
    source: Source, plan: Plan, reading: Reading, checksums: np.ndarray | None, model: Model
) -> Any:
    labels = lazily(source, plan, reading, labels_by(model), checksums)
    if not source.in_memory:
        return labels
    with Pool(find_machines(None, plan.budget).threads) as pool:
        return labels.compute(scheduler=pool)


def describe_with_labels(data: Dataset, model: Model) -> tuple[Clusters, Any]:
    """Labels are a NumPy array for data in memory, and a lazy Dask array for other data."""
    if not data.input.in_memory or (model.prices and active_client() is not None):
        return describe(data, [model])[0], labeller(data)(model)
    if active_client() is not None:
        settings = Settings(missing="skip", memory=data.runner.plan.budget)
        return describe(data, [model])[0], predict(data.input, model, settings)
    sink = ArraySink(np.empty(data.source.shape, np.int32))
    return describe(data, [model], [sink])[0], sink.labels


def predict(
    source: Source, model: Model, settings: Settings, fitted: Clusters | None = None
) -> Any:
    """Each row's cluster, or -1 for a skipped row. Warns if they are unlike the `fitted`."""
    baseline, model = Baseline.of(model, fitted, source.n_rows), model.for_new_rows()

    def apply(reading: Reading, output: RowOutput) -> Any:
        if baseline is None:
            return _apply(source, model, settings, reading, output)
        watch = Watch(output.compute, baseline, model.centers, is_lazy=not source.in_memory)
        labels = _apply(source, model, settings, reading, replace(output, compute=watch))
        watch.warn(watch.found)
        return labels

    return _search(source, model, settings, apply, partial(labels_by, model))


def check_nearest(count: int | None, k: int) -> None:
    if count is not None and count > min(k, MOST_NEAREST):
        most = f"there are only {k:,}" if count > k else f"dkm lists up to {MOST_NEAREST:,}"
        raise InputError(f"The {count:,} nearest centres were asked for, but {most}.")


def nearest(source: Source, model: Model, settings: Settings, count: int) -> Any:
    """Each row's nearest centres, in order, on a last axis. All are -1 for a skipped row."""
    check_nearest(count, len(model.centers))
    model = replace(model, prices=None)
    if count == 1:
        return predict(source, model, settings)[..., None]
    apply = partial(_apply, source, model, settings)
    return _search(source, model, settings, apply, partial(nearest_by, model, count))


def _search(
    source: Source,
    model: Model,
    settings: Settings,
    apply: Callable[[Reading, RowOutput], Any],
    output: Callable[..., RowOutput],
) -> Any:
    reading = _checked_reading(source, model, settings)
    as_stored = model.space.metric == "euclidean" and model.space.offset is None
    as_stored &= model.prices is None
    if as_stored and source.in_memory and not source.sparse and not reading.preparation:
        # Checking the values first would take as long as labelling them, so that waits for a fault.
        with suppress(FaultyRowsError):
            trusting = replace(reading, is_ordinary=on_trust)
            return apply(trusting, output(unchecked=True))
    return apply(reading, output())


def transform(source: Source, model: Model, settings: Settings) -> Any:
    """Each row's distance to every centre: as float32, if that holds the rows' own type."""
    reading = _checked_reading(source, model, settings)
    return _apply(source, model, settings, reading, distances_to(model, source.dtype))


def _checked_reading(source: Source, model: Model, settings: Settings) -> Reading:
    if settings.max_skipped is not None:  # lazy answers are never all counted, so it takes a read
        label(source, replace(model, centers=model.centers[:1], prices=None), settings)
    return reading_for(source, settings, model)


def _apply(
    source: Source, model: Model, settings: Settings, reading: Reading, output: RowOutput
) -> Any:
    demand = _demand(source, model, settings)
    if not source.in_memory:
        row_bytes = demand.row_bytes + 8 * int(np.prod(output.shape))
        machines = find_machines(active_client(), settings.memory)
        plan = make_plan(replace(demand, row_bytes=row_bytes), machines)
        return lazily(source, plan, reading, output)
    out = np.empty((*source.shape, *output.shape), output.dtype)
    # Rows and answers are both in this process, so a cluster would only add two journeys.
    with closing(Runner(source, demand, settings.memory, local=True)) as runner:
        runner.run(reading, {0: WriteOutput(output, out)})
    return out
