"""The memory that each stage of a job takes, apart from its blocks and its cache.

Most figures count float64 rows for each cluster. They were measured with `tracemalloc`.
"""

from collections.abc import Sequence
from dataclasses import replace

from dkm.errors import InputError
from dkm.kernels.base.arrays import center_bytes
from dkm.kernels.nearest.quantizer import MAX_FEATURES
from dkm.runtime.plan import Demand, Stage
from dkm.settings import Settings
from dkm.source import Source

MAX_CLUSTERS = 1 << 24
_BUFFER_ROWS = 20  # in each task and beside them: a tile, decoded rows and the features' ranges
_MOMENT_ROWS = 70  # more, while the scaling is worked out
_SPARSE_TABLE = 2.5  # the screen's own table of the centres, as measured while it is made
_CLUSTER_BYTES = 200  # in a task, whatever the features: counts, exemplars and the screen's lists


def usual_pieces(source: Source, settings: Settings) -> int:
    """Of each exact sum. Only the first pass can tell if the values need more."""
    rounded = settings.scale is not None or settings.metric in ("cosine", "correlation")
    return (3 if rounded or source.dtype.itemsize == 8 else 2) + 2 * source.weighted


def to_label(source: Source, k: int) -> Demand:
    return _demand(source, [k], [_stage(source, k, 3, 1.5)], passes_again=False)


def to_fit(
    source: Source, settings: Settings, ks: Sequence[int], sample_rows: int, pieces: int
) -> Demand:
    """`ks` has an entry for each run. All runs go through the stages together."""
    k, row = sum(ks), center_bytes(source.n_features)
    stored = source.row_bytes + 24
    sample = int(min(sample_rows, source.n_rows) * stored)
    stages = [_stage(source, k, 8, pieces + max(2, pieces - 1))]  # describing the clusters
    if settings.metric == "manhattan":
        stages.append(_stage(source, k, 36, 13))
    elif settings.algorithm != "lloyd":
        stages.append(_stage(source, k, 6 + 3 * pieces, pieces))
    seeding, starting = settings.init if isinstance(settings.init, str) else "forgy", []
    if seeding == "auto":
        starting = [_stage(source, max(ks), 20, 0), _stage(source, k, 9, 4 * pieces + 1)]
    elif seeding == "k-means||":
        starting = [_stage(source, k, 36, 6)]
    elif seeding == "k-means++":
        starting = [_stage(source, k, 3 + 32 * stored / row, 16 * stored / row)]
    moments = _MOMENT_ROWS * row * (settings.scale is not None)
    first_pass = Stage(2 * sample, sample + _BUFFER_ROWS * row + moments)
    stages, starting = (
        [Stage(stage.shared + sample, stage.per_task) for stage in each]
        for each in (stages, starting)
    )
    return replace(_demand(source, ks, stages, passes_again=True), seeding=(first_pass, *starting))


def _stage(source: Source, k: int, shared: float, per_task: float) -> Stage:
    row = center_bytes(source.n_features)
    per_task += _SPARSE_TABLE * source.sparse
    task = (k * per_task + _BUFFER_ROWS) * row + k * _CLUSTER_BYTES
    return Stage(int((k * shared + _BUFFER_ROWS) * row), int(task))


def _demand(source: Source, ks: Sequence[int], stages: list[Stage], passes_again: bool) -> Demand:
    d = source.n_features
    if d > MAX_FEATURES or max(ks) > MAX_CLUSTERS:
        raise InputError(
            f"dkm takes up to {MAX_FEATURES:,} features and {MAX_CLUSTERS:,} clusters, "
            f"not {d:,} and {max(ks):,}."
        )
    cycles = sum(10 + d / 2 + k * (d + 8) / 64 for k in ks)
    return Demand(
        source.shape,
        source.chunks,
        source.row_bytes,
        source.in_memory,
        tuple(stages),
        cycles,
        passes_again,
        library_bytes=source.library_bytes,
    )
