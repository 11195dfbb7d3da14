"""The tree, the sketches and the lists of candidates, each against the naive oracle."""

import numpy as np
import oracle
import pytest
import scipy.sparse
from fitting import bits, blobs, fit
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import SHAPES, cuts, problems

from dkm import KMeans
from dkm.errors import InputError
from dkm.kernels.base.arrays import as_centers
from dkm.kernels.base.rows import as_rows
from dkm.kernels.nearest import finder, sketch
from dkm.kernels.nearest.finder import Finder
from dkm.kernels.nearest.leaders import rank_all
from dkm.kernels.nearest.manhattan import rank_by_manhattan
from dkm.kernels.nearest.quantizer import fit_quantizer, quantize_centers
from dkm.kernels.nearest.sieve import Sieve, sift
from dkm.kernels.nearest.sparse import rank_sparse
from dkm.kernels.nearest.tree import build_tree, search_tree
from dkm.kernels.starts.candidates import LABEL_BITS, new_lists, new_usefulness, step_among
from dkm.kernels.sums.accumulator import new_accumulator


def in_order(rows, centers, count):
    return np.argsort(oracle.costs(rows.astype(float), centers), kind="stable")[:, :count]


@st.composite
def searches(draw):
    """Rows, centres that may be huddled, far off or repeated, and how many of them to find."""
    rows, centers = draw(problems(most_rows=300, most_k=150))
    random = np.random.default_rng(draw(st.integers(0, 99)))
    kind = draw(st.sampled_from(["rows", "between", "huddled", "some far"]))
    if kind == "between":
        centers = (centers + random.permutation(centers)) / 2
    elif kind == "huddled":
        centers = centers / 40 + rows.astype(float).mean(axis=0)
    elif kind == "some far":
        centers = centers * random.choice([1, 1, 1, 3, 1e4], (len(centers), 1))
    return rows, centers, min(len(centers), draw(st.sampled_from([1, 1, 2, 8, 40])))


@settings(max_examples=150)
@given(searches())
def test_the_tree_finds_the_oracles_nearest_centres_in_order(search):
    rows, centers, count = search
    found = np.empty((len(rows), count), np.int32)
    search_tree(as_rows(rows), build_tree(centers), as_centers(centers), found)
    assert np.array_equal(found, in_order(rows, centers, count))


@settings(max_examples=300)
@given(searches())
def test_meeting_all_centres_finds_the_oracles_order(search):
    rows, centers, count = search
    found, expected = np.empty((3, len(rows), count), np.int32), in_order(rows, centers, count)
    rank_all(as_rows(rows), as_centers(centers), found[0])
    rank_sparse(as_rows(scipy.sparse.csr_array(rows.astype(float))), as_centers(centers), found[1])
    assert np.array_equal(found[:2], [expected, expected])
    rank_by_manhattan(as_rows(rows), centers, found[2])
    costs = oracle.costs(rows.astype(float), centers, "manhattan")
    assert np.array_equal(found[2], np.argsort(costs, kind="stable")[:, :count])


def sifted(rows, centers, count, axes, hints=np.empty(0, np.int32)):  # noqa: B008
    held, found = as_centers(centers), np.empty((len(rows), count), np.int32)
    quantizer = fit_quantizer(as_rows(rows[: 1 + len(rows) // 2]))  # so some rows are out of range
    quantized, sketcher = quantize_centers(held, quantizer), sketch.new_sketcher(axes, quantizer)
    sketches = sketch.sketch_centers(sketcher, quantized)
    sift(as_rows(rows), Sieve(held, quantizer, quantized, sketcher, sketches), found, hints)
    return found


@settings(max_examples=300)
@given(searches(), st.sampled_from([0, 4, 8, 16, 32, 128]), st.booleans(), st.booleans())
def test_sketches_rule_out_none_of_the_nearest_whatever_the_axes(search, size, is_poor, hinted):
    rows, centers, count = search
    random, axes = np.random.default_rng(0), None
    if 0 < size <= rows.shape[1]:
        principal = sketch.principal_axes(centers)
        if is_poor:  # and not even at right angles
            mixed = random.normal(size=principal.axes.shape) / np.sqrt(rows.shape[1]) / 2
            principal = principal._replace(axes=mixed)
        axes = sketch.choose_axes(principal, size)
    hints = random.integers(len(centers), size=len(rows) * hinted, dtype=np.int32)
    found = sifted(rows, centers, count, axes, hints)
    assert np.array_equal(found, in_order(rows, centers, count))


@pytest.mark.parametrize("shape", ["blobs", "uniform", "tied"])
@pytest.mark.parametrize(("d", "k", "size"), [(20, 9000, 4), (20, 9000, 0), (600, 300, 64)])
def test_more_centres_than_can_be_kept_and_more_features_than_axes(shape, d, k, size):
    rows = SHAPES[shape](np.random.default_rng(0), k + 70, d)
    rows, centers = rows[k:], rows[:k]
    axes = sketch.choose_axes(sketch.principal_axes(centers), size) if size else None
    assert np.array_equal(sifted(rows, centers, 3, axes), in_order(rows, centers, 3))


def test_a_tree_too_large_for_the_cache():
    random = np.random.default_rng(0)
    rows, centers = random.normal(size=(100, 3)), random.normal(size=(50_001, 3))
    found = np.empty((100, 2), np.int32)
    search_tree(as_rows(rows), build_tree(centers), as_centers(centers), found)
    assert np.array_equal(found, in_order(rows, centers, 2))


@settings(max_examples=150)
@given(searches(), st.integers(0, 99))
def test_a_step_finds_the_two_nearest_candidates(search, seed):
    (rows, centers, _), random = search, np.random.default_rng(seed)
    k, cells = len(centers), random.integers(3, size=len(rows))
    members = [np.sort(random.permutation(k)[: random.integers(1, k + 1)]) for _ in range(3)]
    lists = new_lists(np.array([len(each) for each in members]))
    lists.members[: lists.starts[-1]] = np.concatenate(members)
    table = oracle.costs(rows.astype(float), centers)
    unit = max(table.max(), 1e-9) / 2**30
    for cell, own in enumerate(members):
        table[np.ix_(cells == cell, np.setdiff1d(np.arange(k), own))] = np.inf
    labels, (best, *second) = table.argmin(axis=1), np.sort(table).T[:2]

    described, use = as_rows(rows), new_usefulness(k, unit, len(rows))
    sums = new_accumulator(np.zeros((1, described.width)), k)
    assert np.array_equal(step_among(described, cells, lists, Finder(centers)), labels)
    assert np.array_equal(step_among(described, cells, lists, Finder(centers), sums, use), labels)
    assert np.array_equal(sums.counts, np.bincount(labels, minlength=k))
    assert use.errors == pytest.approx(np.bincount(labels, best / unit, k), abs=len(rows))
    if second:
        losses = np.minimum((second[0] - best) / unit, use.most)
        assert use.losses == pytest.approx(np.bincount(labels, losses, k), abs=2 * len(rows))
        for j in set(labels[np.isfinite(second[0])]):
            nearest = table[labels == j, use.rivals[j] % 2**LABEL_BITS].min()
            assert nearest == pytest.approx(second[0][labels == j].min(), abs=unit)


@pytest.fixture(params=[2e3, 1e6], ids=["then bounds", "throughout"])
def pruning(request):
    """Small jobs use the tree or sketches too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(finder, "_WORK_OVER_TRIAL", 0)
        patch.setattr(Finder, "_plain_cycles", lambda *_: request.param)
        yield


@settings(max_examples=50)
@given(problem=problems(), cut=cuts, max_iter=st.sampled_from([1, 3, 60]))
def test_lloyd_is_the_oracles_with_any_assigner(pruning, problem, cut, max_iter):
    rows, start = problem
    model = fit(rows, init=start, max_iter=max_iter, **cut)
    centers, labels = oracle.lloyd(rows, start, max_iter)
    assert np.array_equal(model.cluster_centers_, centers)
    assert np.array_equal(model.labels_, labels)
    assert np.array_equal(model.predict(rows), labels)


@pytest.mark.parametrize("d", [3, 40])
@pytest.mark.parametrize("scratch", [None, "none"])
def test_the_same_bits_out_of_core(pruning, tmp_path, d, scratch):
    np.save(file := tmp_path / "rows.npy", rows := blobs(20_000, d, 30, spread=1).astype("f4"))
    job = {"init": rows[:90], "max_iter": 40, "metric": "cosine"}
    assert bits(fit(file, **job, memory="150kB", scratch=scratch)) == bits(fit(rows, **job))


def test_predict_names_a_faulty_row(pruning):
    rows = blobs(500, 40, 5)
    model = KMeans.from_centers(rows[:50])
    rows[321, 7] = np.nan
    with pytest.raises(InputError, match="321"):
        model.predict(rows)


@pytest.mark.parametrize(
    ("d", "rank", "means"), [(3, 3, "tree"), (96, 12, "sketches"), (15, 15, "screen")]
)
def test_the_cheapest_means_is_chosen(d, rank, means):
    random = np.random.default_rng(0)
    rows = (random.random((200_000, rank)) @ np.eye(rank, d)).astype("f4")
    found = Finder(rows[: 8000 if rank < 15 else 3000].astype(float))
    prunes = found.cost(as_rows(rows)) < 1
    assert means == ("screen" if not prunes else "sketches" if found.choice.axes else "tree")


@pytest.mark.parametrize("d", [3, 40])
@pytest.mark.parametrize("units", [1e-160, 1e-42, 1e39, 1e148])
def test_any_units_and_one_extreme_row(pruning, d, units):
    rows = blobs(700, d, 12, spread=1.5) * units
    rows[5] = 1e149 if units < 1 else 1e-300
    centers, labels = oracle.lloyd(rows, rows[:60], 5)
    model = fit(rows, init=rows[:60], max_iter=5)
    assert np.array_equal(model.cluster_centers_, centers)
    assert np.array_equal(model.labels_, labels)
