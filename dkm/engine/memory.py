"""The memory that each stage of a job takes, apart from its blocks and its cache.

Most figures count float64 rows for each cluster. They were measured with `tracemalloc`.
"""

from collections.abc import Sequence
from dataclasses import replace

from dkm.errors import InputError
from dkm.kernels.base.arrays import center_bytes
from dkm.kernels.nearest.quantizer import MAX_FEATURES
from dkm.passes.labelling import threads_share_sums
from dkm.passes.prepared import reading_bytes
from dkm.passes.priced import MOST_HELD, STRATA, most_sampled
from dkm.runtime.plan import Demand, Stage
from dkm.seeding.base import most_centers, neighbour_count, starts_in_levels
from dkm.seeding.plusplus import OVERSAMPLING
from dkm.settings import Settings
from dkm.source import Source

MAX_CLUSTERS = 1 << 24
_BUFFER_ROWS = 20  # in each task and beside them: a tile, decoded rows and the features' ranges
_MOMENT_ROWS = 70  # more, while the scaling is worked out
_SPARSE_TABLE = 2.5  # the screen's own table of the centres, as measured while it is made
_SCREEN_ROWS = 0.3  # in a task: the quantised centres
_CLUSTER_BYTES = 80  # in a task, whatever the features: counts, shifts and the screen's lists
_DESCRIPTION_BYTES = 160  # likewise, for each cluster's exemplars and totals
_ARC_BYTES, _PART_BYTES = 12, 200  # in the transport problem: for two clusters, and a sampled row
_NEAREST_BYTES = 8  # for each, in a block, which the plan counts twice


def usual_pieces(source: Source, settings: Settings) -> int:
    """Of each exact sum. Only the first pass can tell if the values need more."""
    rounded = settings.scale is not None or settings.metric in ("cosine", "correlation")
    narrow = source.dtype.kind in "biu" and source.dtype.itemsize <= 2
    return (3 if rounded or source.dtype.itemsize == 8 else 2 - narrow) + 2 * source.weighted


def to_label(source: Source, k: int) -> Demand:
    return _demand(source, [k], [_stage(source, k, 3, _SCREEN_ROWS)], passes_again=False)


def with_nearest(demand: Demand, count: int) -> Demand:
    """A block's rows each have so many nearest centres, and copies on their way to the store."""
    row_bytes = demand.row_bytes + _NEAREST_BYTES * count
    kept_share = demand.kept_share * demand.row_bytes / row_bytes
    return replace(demand, row_bytes=row_bytes, kept_share=kept_share) if count else demand


def to_fit(
    source: Source, settings: Settings, ks: Sequence[int], sample_rows: tuple[int, int], pieces: int
) -> Demand:
    """`ks` has an entry for each run. All runs go through the stages together.

    `sample_rows` are those that the seeding has, and those that are kept after it.
    """
    k, row = sum(ks), center_bytes(source.n_features)
    stored = source.row_bytes + 24
    sample, lasting = (int(min(count, source.n_rows) * stored) for count in sample_rows)
    # Lloyd holds the start, the centres, their means, and what a checkpoint is being made of.
    lloyd = replace(_stage(source, k, 4, pieces + _SCREEN_ROWS), merge_copies=False)
    stages = [lloyd, *_describing(source, ks, pieces)]
    if settings.metric == "manhattan":
        stages.append(_stage(source, k, 36, 13))
    elif settings.algorithm != "lloyd":
        stages.append(_stage(source, k, 6 + 3 * pieces, pieces))
    if settings.bounds_sizes:
        stages.append(_bounding(source, ks, pieces))
    seeding, starting = settings.init if isinstance(settings.init, str) else "forgy", []
    if seeding == "auto":
        starting = _searching(source, ks, pieces)
    elif seeding == "k-means||":
        # The candidates are as many as the default draws for this k.
        drawn = min(settings.oversampling_factor or 0, source.n_rows) / OVERSAMPLING
        starting = [_stage(source, sum(max(each, int(drawn)) for each in ks), 36, 6)]
    elif seeding == "k-means++":
        starting = [_stage(source, k, 3 + 32 * stored / row, 16 * stored / row)]
    moments = _MOMENT_ROWS * row * (settings.scale is not None)
    first_pass = Stage(sample, 3 * sample // 2 + _BUFFER_ROWS * row + moments)
    stages, starting = (
        [replace(stage, shared=stage.shared + held) for stage in each]
        for each, held in ((stages, lasting), (starting, sample))
    )
    return replace(_demand(source, ks, stages, passes_again=True), seeding=(first_pass, *starting))


def _searching(source: Source, ks: Sequence[int], pieces: int) -> list[Stage]:
    few = [k for k in ks if not starts_in_levels(source, k)]
    many = sum(most_centers(source, k) for k in ks if starts_in_levels(source, k))
    lists = 2 * 4 * many * neighbour_count(source)
    # The points that fix the cells, the centres, their means, and those of a checkpoint.
    levels = _stage(source, many, 4 + _SCREEN_ROWS, 1)
    shared, per_task = (levels.shared + lists, levels.per_task) if many else (0, 0)
    stages = _stage(source, max(few, default=0), 20, 0), _stage(source, sum(few), 9, 4 * pieces + 1)
    return [Stage(each.shared + shared, each.per_task + per_task, bool(few)) for each in stages]


def _bounding(source: Source, ks: Sequence[int], pieces: int) -> Stage:
    """Each run has a sample of rows, and one run at a time solves its transport problem."""
    k, d = max(ks), source.n_features
    rows = [min(most_sampled(each, d), source.n_rows) for each in ks]
    samples, counts = sum(rows) * (source.row_bytes + 24), 32 * STRATA * sum(ks)
    solving = _ARC_BYTES * k**2 + _PART_BYTES * max(rows)
    lloyd, tile = _stage(source, sum(ks), 5 + 3 * pieces, pieces + 1), 32 * center_bytes(d)
    shared = lloyd.shared + 1.5 * samples + solving + tile
    return Stage(int(shared), int(lloyd.per_task + MOST_HELD * samples + counts + tile), False)


def _describing(source: Source, ks: Sequence[int], pieces: int) -> list[Stage]:
    """The last pass, with its sums and squares; then the result, as it is stored."""
    squares, k = max(2, pieces - 1), sum(ks)
    shared = sum(each for each in ks if threads_share_sums(each, source.n_features)) / k
    # The centres, means and scatter, the anchors that an assigner keeps, and any padded copies.
    beside = 4 + (source.n_features % 8 > 0) + source.sparse
    last = _stage(source, k, beside + shared * squares, pieces + (1 - shared) * squares)
    result, figures = _stage(source, k, beside + 2, pieces), k * _DESCRIPTION_BYTES
    return [
        Stage(last.shared + figures, last.per_task + int((1 - shared) * figures), False),
        Stage(result.shared + figures, result.per_task, False),
    ]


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
        reading_bytes(source),
        source.in_memory,
        tuple(stages),
        cycles,
        passes_again,
        library_bytes=source.library_bytes,
        kept_share=source.row_bytes / reading_bytes(source),
    )
