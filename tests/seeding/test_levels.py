"""The start for large k, and the default stop after it."""

import numpy as np
import oracle
import pytest
from fitting import bits, blobs, fit
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import cuts, problems
from scipy import sparse

from dkm import engine
from dkm.jobs.identity import differences, identify, settings_record
from dkm.readers import open_source
from dkm.seeding import base, neighbours
from dkm.settings import Settings


@pytest.fixture(autouse=True, scope="module")
def small_jobs_too():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base, "LARGE_K", 1)
        patch.setattr(base, "_LARGE_JOB", 0)
        yield


METHODS = [{}, {"scale": "standardize", "n_init": 2}, {"metric": "manhattan"}]


@settings(max_examples=50)
@given(problems(most_rows=500, most_k=60), cuts, st.sampled_from(METHODS), st.booleans())
def test_the_same_bits_for_any_cut_and_budget(problem, cut, method, weighted):
    rows, start = problem
    weights = np.random.default_rng(0).random(len(rows)) + 0.01 if weighted else None
    job = {"k": len(start), "weights": weights, "tol": None, "max_iter": 6} | method
    model = fit(rows, **job)
    assert bits(fit(rows, **job, **cut)) == bits(model)
    if not method:
        labels = oracle.nearest(rows.astype(float), model.cluster_centers_)
        assert np.array_equal(model.labels_, labels)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_the_same_bits_however_rows_are_stored(tmp_path, metric):
    rows = blobs(9000, 40, 50).round().clip(0, 99)
    np.save(tmp_path / "rows.npy", rows.astype("f4"))
    job = {"k": 150, "tol": None, "metric": metric}
    model = fit(rows, **job)
    assert bits(fit(sparse.csr_array(rows.astype("u1")), **job)) == bits(model)
    for scratch in (None, "none"):
        assert bits(fit(tmp_path / "rows.npy", **job, memory="1kB", scratch=scratch)) == bits(model)
    assert np.array_equal(
        model.labels_, oracle.nearest(oracle.embed(rows, metric), model.cluster_centers_)
    )


def test_the_same_bits_on_two_worker_processes(request):
    rows = blobs(6000, 9, 80).astype("f4")
    on_threads = bits(fit(rows, 120, tol=None))
    request.getfixturevalue("client")
    assert bits(fit(rows, 120, tol=None, block_rows=500)) == on_threads


def test_it_resumes_from_each_step_with_the_same_bits():
    source, chosen, steps = open_source(blobs(3000, 5, 60)), Settings(), []

    def centers(**more):
        with engine.open_dataset(source, chosen, [70]) as data:
            return engine.fit(data, chosen, [70], **more)[0].model.centers.tobytes()

    whole = centers(observe=steps.append)
    assert sum(step.stage == "seeding" for step in steps) > 10
    assert {centers(resume=step.checkpoint()) for step in steps} == {whole}


@pytest.mark.parametrize("d", [2, 50])
def test_each_of_many_clear_groups_gets_one_centre(d):
    random = np.random.default_rng(1)
    truth = random.normal(size=(300, d)) * 1000
    rows = truth[random.integers(300, size=12_000)] + random.normal(size=(12_000, d)) / 10
    found = fit(rows, 300, tol=None).cluster_centers_
    assert len(set(oracle.nearest(found, truth))) == 300


def test_a_few_far_rows_get_a_centre():
    rows = blobs(30_000, 4, 20)
    rows[12_345:12_348] += 1e7
    labels = fit(rows, 100, tol=None).labels_
    assert set(np.flatnonzero(np.isin(labels, labels[12_345:12_348]))) == {12_345, 12_346, 12_347}


def test_it_ends_below_lloyd_from_plusplus_with_no_empty_cluster():
    rows = blobs(20_000, 40, 500, spread=2.0)
    model = fit(rows, 200, tol=None)
    assert model.inertia_ < fit(rows, 200, init="k-means++").inertia_
    assert model.result_.clusters.counts.min() > 0


def test_as_many_clusters_as_distinct_rows():
    rows = np.repeat(blobs(90, 3, 4), 5, axis=0)
    assert fit(rows, 90, tol=None).inertia_ == pytest.approx(0, abs=1e-20)


def test_a_given_tol_keeps_its_meaning():
    rows = blobs(8000, 70, 30, spread=0.3)
    default, given = (fit(rows, 200, tol=tol) for tol in (None, 1e-5))
    assert default.n_iter_ < given.n_iter_
    falls = -np.diff(objectives := given.result_.fit.objectives) / objectives[:-1]
    assert (falls[:-1] >= 1e-5).all()
    assert given.inertia_ < default.inertia_ < 1.01 * given.inertia_


@pytest.mark.parametrize(
    ("k", "earlier", "now", "same"),
    [
        (5000, 1e-5, None, True),
        (5000, None, 1e-5, False),
        (5, None, 1e-5, True),
        (5, 0, None, False),
    ],
)
def test_a_result_at_the_strict_tol_serves_the_default(k, earlier, now, same):
    source = open_source(np.zeros((9, 2)))
    jobs = (
        identify("fit", {"k": [k]} | settings_record(Settings(tol=tol)), source)
        for tol in (earlier, now)
    )
    assert same == (not differences(*jobs))


def test_neighbours_are_sought_in_the_cells_around(monkeypatch):
    monkeypatch.setattr(neighbours, "_POOL", 100)
    centers = blobs(1000, 20, 40, spread=50)
    coarse = fit(centers, 40, init="k-means++").cluster_centers_
    lists = neighbours.neighbours(centers, centers, coarse, 5, threads=2)
    expected = np.argsort(oracle.costs(centers, centers))[:, :5]
    assert np.array_equal(lists.members[:5000].reshape(-1, 5), expected)


@pytest.mark.parametrize("units", [2.0**-400, 2.0**-14, 2.0**400])
@pytest.mark.parametrize("weighted", [False, True])
def test_units_change_no_cluster(units, weighted):
    rows = blobs(3000, 6, 40)
    weights = np.random.default_rng(0).lognormal(size=3000) if weighted else None
    plain, scaled = (fit(rows * each, 60, weights, tol=None) for each in (1, units))
    assert np.array_equal(plain.labels_, scaled.labels_)


@pytest.mark.parametrize("more", [{"sample": 0.5}, {"algorithm": "hartigan-wong"}, {"pca": 3}])
def test_it_serves_other_settings(more):
    rows = blobs(6000, 8, 50, spread=9)
    model = fit(rows, 50, tol=None, **more)
    assert model.inertia_ < 1.02 * fit(rows, 50, init="k-means++", n_init=3, **more).inertia_
    assert bits(fit(rows, 50, tol=None, block_rows=700, **more)) == bits(model)
