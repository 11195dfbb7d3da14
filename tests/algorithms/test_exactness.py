"""The first two guarantees: the naive oracle's labels, and the same bits however work is cut."""

import os
import subprocess
import sys

import dask.array as da
import numpy as np
import oracle
import pytest
import zarr
from fitting import bits, blobs, fit
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from problems import SHAPES, cuts, problems
from skipping import require

from dkm.kernels.base.jit import CHECKS_BOUNDS, CPU_FEATURES
from dkm.kernels.base.rows import as_rows
from dkm.kernels.sums.costs import costs_of, count_labels, rounded
from dkm.kernels.sums.exact import make_rounders, recut


@settings(max_examples=150)
@given(problems(), st.integers(1, 25))
def test_lloyd_has_the_oracles_centres_and_labels_after_any_iteration(problem, max_iter):
    rows, start = problem
    model = fit(rows, init=start, max_iter=max_iter)
    centers, labels = oracle.lloyd(rows, start, max_iter)
    assert np.array_equal(model.cluster_centers_, centers)
    assert np.array_equal(model.labels_, labels)
    assert model.inertia_ == pytest.approx(oracle.objective(rows.astype(float), centers), rel=1e-13)


@pytest.mark.parametrize(
    ("shape", "n", "d", "k"),
    [
        ("blobs", 6000, 2, 300),
        ("uniform", 5000, 20, 90),
        ("uniform", 9000, 3, 20),
        ("tied", 4000, 6, 70),
        ("heavy tails", 5000, 4, 150),
        ("sorted", 4000, 1, 200),
        ("far apart", 3000, 40, 33),
        ("uniform", 3000, 260, 5),
    ],
)
@pytest.mark.slow
def test_pruning_changes_no_label_over_a_long_fit(shape, n, d, k):
    rows = SHAPES[shape](np.random.default_rng(1), n, d).astype("f4")
    centers, labels = oracle.lloyd(rows, rows[:k], 30)
    model = fit(rows, init=rows[:k], max_iter=30)
    assert np.array_equal(model.cluster_centers_, centers)
    assert np.array_equal(model.labels_, labels)


@settings(max_examples=60)
@given(
    problems(most_rows=400, most_k=14),
    cuts,
    st.sampled_from(["auto", "forgy", "random-partition", "k-means++", "k-means||"]),
    st.sampled_from(
        [
            {},
            {"scale": "standardize", "n_init": 2},
            {"algorithm": "macqueen"},
            {"algorithm": "hartigan-wong", "scale": "center"},
            {"metric": "manhattan"},
        ]
    ),
    st.booleans(),
)
def test_the_same_bits_for_any_cut_and_budget(problem, cut, init, method, weighted):
    rows, start = problem
    weights = np.random.default_rng(0).random(len(rows)) + 0.01 if weighted else None
    job = {"k": len(start), "init": init, "weights": weights, "tol": 1e-5, "max_iter": 12} | method
    assert bits(fit(rows, **job, **cut)) == bits(fit(rows, **job))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("init", ["auto", "forgy"])
def test_the_same_bits_in_memory_and_out_of_core(tmp_path, init, metric):
    rows = blobs(200_000, 5, 30, spread=1.5).astype("f4")
    rows[::1001, 2] = np.nan
    store = zarr.create_array(tmp_path / "rows.zarr", data=rows, chunks=(5000, 5))
    job = {"k": 12, "init": init, "metric": metric, "missing": "skip", "max_iter": 40}
    streamed, spilled = (fit(store, **job, memory="500kB", scratch=s) for s in ("none", None))
    assert streamed.result_.summary["store_reads"] > 2
    assert spilled.result_.summary["scratch_reads"] > 2
    assert bits(streamed) == bits(spilled) == bits(fit(rows, **job))


@pytest.mark.parametrize("algorithm", ["lloyd", "hartigan-wong"])
@pytest.mark.slow
def test_the_same_bits_on_two_worker_processes(request, algorithm):
    rows = blobs(5000, 6, 20).astype("f4")
    job = {"k": 9, "init": "k-means||", "algorithm": algorithm, "scale": "standardize"}
    on_threads = bits(fit(rows, **job))
    request.getfixturevalue("client")
    assert bits(fit(rows, **job)) == on_threads
    assert (
        bits(fit(da.from_array(rows, chunks=(333, 4)), **job, block_rows=100, partitions=15))
        == on_threads
    )


@settings(max_examples=40)
@given(problems(most_rows=200, most_k=10), st.sampled_from(["euclidean", "manhattan"]))
def test_whole_weights_equal_repeated_rows(problem, metric):
    rows, start = problem
    weights = np.random.default_rng(0).integers(0, 5, len(rows))
    assume(len(np.unique(rows[weights > 0] + 0.0, axis=0)) >= len(start))
    weighted = fit(rows, init=start, weights=weights, metric=metric)
    repeated = fit(np.repeat(rows, weights, axis=0), init=start, metric=metric)
    assert np.array_equal(weighted.cluster_centers_, repeated.cluster_centers_)
    assert weighted.inertia_ == pytest.approx(repeated.inertia_, rel=1e-13)


_DIGEST = """
import hashlib
import oracle
from fitting import bits, blobs, fit
from dkm.kernels.base.simd import TILE
from dkm.kernels.nearest import finder
from dkm.seeding import base
rows = blobs(3000, 21, 40).astype("f2")
models = [fit(rows, 37), fit(rows, 150, init="k-means++", metric="cosine", max_iter=15)]
base.LARGE_K = base._LARGE_JOB = finder._WORK_OVER_TRIAL = 0
finder.Finder._plain_cycles = lambda *_: 1e5
for wide in blobs(3000, 70, 40).astype("f4"), rows[:, :3]:
    models.append(model := fit(wide, 100, max_iter=3))
    assert (model.labels_ == oracle.nearest(wide, model.cluster_centers_)).all()
print(TILE, hashlib.sha256(repr([bits(model) for model in models]).encode()).hexdigest())
"""


@pytest.mark.slow
def test_the_same_bits_at_each_vector_width():
    require("+avx2" in CPU_FEATURES, "only an x86 CPU with AVX2 can run narrower vectors too")
    machines = [
        {},
        {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"},
        {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ""},
    ]
    runs = [
        subprocess.Popen(
            [sys.executable, "-c", _DIGEST],
            env=os.environ | machine | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for machine in machines
    ]
    widths, digests = zip(*(run.communicate()[0].split() for run in runs), strict=True)
    assert widths[1:] == ("16", "8")
    assert len(set(digests)) == 1


@pytest.mark.parametrize("units", [1e-120, 1e-42, 1.0, 1e39, 1e140])
def test_rows_left_unread_keep_their_labels_in_any_units(tmp_path, units):
    rows = blobs(20_000, 3, 12, spread=1.5) * units
    store = zarr.create_array(tmp_path / "rows.zarr", data=rows, chunks=(1000, 3))
    assert bits(fit(store, init=rows[:7], memory="100kB", scratch="none")) == bits(
        fit(rows, init=rows[:7])
    )


@pytest.mark.parametrize("memory", [None, "60kB"])
@pytest.mark.parametrize("d", [1, 2])
def test_blocks_of_sorted_rows_that_the_centres_leave_behind(tmp_path, d, memory):
    rows = SHAPES["sorted"](np.random.default_rng(0), 30_000, d).astype("f4")
    store = zarr.create_array(tmp_path / "rows.zarr", data=rows, chunks=(1000, d))
    start = rows[[9000, 9010, 9300]]
    model = fit(store, init=start, max_iter=40, memory=memory, block_rows=1000, scratch="none")
    centers, labels = oracle.lloyd(rows, start, 40)
    assert np.array_equal(model.cluster_centers_, centers)
    assert np.array_equal(np.asarray(model.labels_), labels)


@pytest.mark.parametrize("outlier", [1e125, 1e149, 1e-300, 5e-324])
def test_one_extreme_row_blurs_no_other_cluster(outlier):
    groups = np.array([[10.0, 10], [20, 20], [30, 10]])
    rows = np.vstack([np.repeat(groups, 50, axis=0) + blobs(150, 2, 1, spread=0), [[outlier] * 2]])
    start = rows[[0, 50, 100, 150]]
    model, (centers, labels) = fit(rows, init=start), oracle.lloyd(rows, start)
    assert np.array_equal(model.cluster_centers_, centers)
    within = model.result_.summary["sums_of_squares"]["within"]
    assert within == pytest.approx(((rows - centers[labels]) ** 2).sum())


@pytest.mark.parametrize("scale", ["center", "standardize"])
def test_opposite_outliers_blur_no_scaled_cluster(scale):
    rows = np.vstack([np.repeat([[10.0], [20], [31]], 50, axis=0), [[1e100], [-1e100]]])
    start = rows[[0, 50, 100, 150, 151]]
    assert fit(rows, init=start, scale=scale).cluster_centers_ == pytest.approx(start)


@pytest.mark.parametrize("size", [1e-140, 1e147, 1e148])
@pytest.mark.parametrize("heaviest", [1, 1e10])
def test_the_scaling_of_extreme_values(size, heaviest):
    rows, weights = np.random.default_rng(0).normal(size=(200, 2)), np.linspace(1, heaviest, 200)
    model = fit(rows * size, 1, scale="standardize", weights=weights)
    assert model.inertia_ == pytest.approx(2 * weights.sum(), rel=1e-12)


def test_medians_of_signed_zeros_have_the_same_bits_for_any_cut():
    rows = np.round(blobs(3000, 3, 4, spread=0.4) * 0.6)
    fits = [fit(rows, 4, metric="manhattan", block_rows=size) for size in (7, 100, 1001, 3000)]
    assert len({model.cluster_centers_.tobytes() for model in fits}) == 1
    assert not np.signbit(fits[0].cluster_centers_[fits[0].cluster_centers_ == 0]).any()


def test_sums_keep_their_value_on_a_finer_grid():
    coarse, fine = (make_rounders(np.full(8, 10), np.full(8, low), 1000) for low in (-60, -200))
    sums = recut(np.random.default_rng(0).integers(2**50, size=(3, 1, 8)) / 2**40, coarse)
    assert np.array_equal(rounded(recut(sums, fine), fine), rounded(sums, coarse))


@pytest.mark.skipif(not CHECKS_BOUNDS, reason="needs DKM_BOUNDSCHECK=1")
def test_the_bounds_check_catches_a_label_out_of_range():
    with pytest.raises(IndexError):
        count_labels(np.array([0, 3], np.int32), 3)
    with pytest.raises(IndexError):
        costs_of(as_rows(np.ones((4, 3)))._replace(n=5), np.zeros(5, np.int32), np.ones((1, 8)))
