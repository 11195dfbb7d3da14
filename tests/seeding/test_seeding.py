"""Each seeding has its stated distribution."""

from collections import Counter
from itertools import permutations

import numpy as np
import oracle
import pytest
import zarr
from fitting import bits, blobs, fit
from scipy import sparse
from scipy.stats import chisquare, kstest

from dkm import engine
from dkm.algorithms.state import SavedState
from dkm.engine.fitting import SEEDINGS
from dkm.passes.samples import Draw
from dkm.readers import open_source
from dkm.seeding.base import Seeding
from dkm.settings import Settings

DRAWS = 1500


def starts(rows, k, init, weights=None, count=DRAWS):
    source = open_source(np.array(rows, float)[:, None], weights=weights)
    for seed in range(count):
        with engine.open_dataset(source, Settings(seed=seed), [k]) as data:
            (centers,) = data.run_together([SEEDINGS[init](Seeding(data, k, 0, SavedState()))])
        yield tuple(centers[:, 0])


def assert_follows(outcomes, chances):
    seen = Counter(outcomes)
    assert seen.keys() <= chances.keys()
    expected = np.array(list(chances.values())) * seen.total()
    assert chisquare([seen[outcome] for outcome in chances], expected).pvalue > 1e-3


def in_turn(order, rates):
    """The chance of drawing these first, in this order, without replacement."""
    left = sum(rates.values()) - np.cumsum([0, *(rates[each] for each in order[:-1])])
    return np.prod([rates[each] for each in order] / left)


@pytest.mark.parametrize(
    ("rows", "weights"), [([0, 0, 0, 1, 5, 5], None), ([0, 1, 5, 9], [3, 1, 2, 0])]
)
def test_forgy_draws_distinct_values_by_their_weight(rows, weights):
    rates = {0: 3, 1: 1, 5: 2}
    chances = {pair: in_turn(pair, rates) for pair in permutations(rates, 2)}
    assert_follows(starts(rows, 2, "forgy", weights), chances)


def test_plusplus_keeps_the_better_of_two_rows_drawn_by_cost():
    weights = {0: 1.0, 2: 2.0, 5: 1.5, 9: 0.7}
    chances = Counter()
    for first in weights:
        rates = {
            row: weight * (row - first) ** 2 for row, weight in weights.items() if row != first
        }

        def objective(second, first=first):
            return sum(
                w * min((row - first) ** 2, (row - second) ** 2) for row, w in weights.items()
            )

        for pair in permutations(rates, 2):
            chances[first, min(pair, key=objective)] += in_turn([first], weights) * in_turn(
                pair, rates
            )
    assert_follows(starts(list(weights), 2, "k-means++", list(weights.values())), chances)


def test_plusplus_on_a_pool_draws_by_cost_too():
    values, counts = np.array([0.0, 1.0, 30.0]), np.array([5000, 2000, 4])
    chances = Counter()
    for first, count in zip(values, counts, strict=True):
        rates = counts * (values - first) ** 2
        objectives = [counts @ np.minimum((values - first) ** 2, (values - v) ** 2) for v in values]
        for one, other in np.ndindex(3, 3):
            row_rate = rates[one] / counts[one]
            later = (rates[other] - row_rate * (one == other)) / (rates.sum() - row_rate)
            second = values[min(one, other, key=objectives.__getitem__)]
            chances[second] += count / counts.sum() * rates[one] / rates.sum() * later
    seconds = (pair[1] for pair in starts(np.repeat(values, counts), 2, "k-means++", count=600))
    assert_follows(seconds, chances)


def test_plusplus_finds_rare_far_groups_in_a_few_reads_for_any_cut(tmp_path):
    rows = blobs(120_000, 4, 30, spread=30).astype("f4")
    rows[[5, 70_001, 119_999]] += np.array([[1e4], [-1e6], [1e8]], "f4")
    job = {"k": 33, "init": "k-means++", "max_iter": 1}
    stored = fit(
        zarr.create_array(tmp_path / "rows", data=rows, chunks=(5000, 4)),
        **job,
        memory="200kB",
        scratch="none",
    )
    assert stored.inertia_ < 1.5 * rows.size
    assert 4 < stored.result_.summary["store_reads"] < 20
    assert bits(stored) == bits(fit(rows, **job, block_rows=7001, partitions=5))


def test_a_round_of_parallel_seeding_draws_by_cost():
    rates = {1: 1, 2: 4, 3: 9}
    with engine.open_dataset(open_source(np.arange(4.0)[:, None]), Settings(), [1]) as data:
        drawn = data.run_passes(
            [Draw(2, stream, np.zeros((1, 8)), True) for stream in range(0, DRAWS * 977, 977)]
        )
    chances = {pair: in_turn(pair, rates) for pair in permutations(rates, 2)}
    assert_follows((tuple(picks.index) for picks in drawn), chances)


def test_random_partition_starts_from_means_of_random_groups():
    rows = np.random.default_rng(0).normal(size=2000)
    means = np.array(list(starts(rows, 4, "random-partition", count=300)))[:, 0]
    assert kstest((means - rows.mean()) / (rows.std() * np.sqrt(3 / 2000)), "norm").pvalue > 1e-3


@pytest.mark.parametrize("init", ["auto", "k-means++", "k-means||"])
def test_careful_seedings_find_separate_groups(init):
    rows = blobs(3000, 8, 25, spread=50)
    assert fit(rows, 25, init=init, max_iter=1).inertia_ < 1.05 * rows.size


@pytest.mark.parametrize("seed", range(4))
def test_the_search_gives_far_rows_a_centre_whether_its_sample_has_them_or_not(seed):
    rows = blobs(200_000, 2, 20, spread=300)
    far = np.arange(8) * 25_000
    rows[far] = 1e5 * np.arange(1, 9)[:, None]
    labels = fit(rows, 28, random_state=seed).labels_
    assert (np.bincount(labels)[labels[far]] == 1).all()


def test_the_search_through_cells_gives_the_same_bits_for_any_cut_and_storage():
    rows = blobs(40_000, 40, 9).clip(0)
    whole = bits(fit(rows, 6))
    assert bits(fit(rows, 6, block_rows=3001, partitions=5)) == whole
    assert bits(fit(sparse.csr_array(rows), 6)) == whole


def test_the_search_takes_copies_of_a_row_as_its_weight():
    rows = blobs(120, 3, 4, spread=1)
    weighted = fit(rows, 9, weights=np.full(120, 8.0))
    assert fit(np.repeat(rows, 8, axis=0), 9).inertia_ < 1.005 * weighted.inertia_


def test_restarts_keep_the_best():
    rows = blobs(2000, 2, 25, spread=20)
    inertias = [fit(rows, 25, init="forgy", n_init=n_init).inertia_ for n_init in (1, 3, 12)]
    assert inertias == sorted(inertias, reverse=True)
    assert inertias[-1] < inertias[0]


@pytest.mark.parametrize("sample", [700, 0.1])
def test_a_sample_trains_on_that_many_rows_and_labels_all(sample):
    rows = np.zeros((7000, 2))
    rows[:, 0] = np.arange(7000) ** 0.5
    model = fit(rows, 700, sample=sample, init="forgy")
    assert np.isin(model.cluster_centers_[:, 0], rows[:, 0]).all()
    assert np.array_equal(model.labels_, oracle.nearest(rows, model.cluster_centers_))
    with pytest.raises(ValueError, match="700 distinct"):
        fit(rows, 701, sample=sample)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("spread", [1, 50])
def test_rounds_that_measure_only_the_early_rows_draw_the_same_ones(
    monkeypatch, metric, weighted, spread
):
    rows = blobs(30_000, 3, 6, spread=spread).round(1)
    weights = np.arange(len(rows)) % 4 if weighted else None
    job = {"init": "k-means||", "metric": metric, "max_iter": 1, "weights": weights}
    lazily, drawn = Draw._lazily, []
    monkeypatch.setattr(Draw, "_lazily", lambda *given: drawn.append(lazily(*given)) or drawn[-1])
    found = bits(fit(rows, 5, block_rows=10_000, **job))
    assert any(each is not None for each in drawn)
    monkeypatch.setattr(Draw, "_lazily", lambda *_: None)
    assert bits(fit(rows, 5, **job)) == found
