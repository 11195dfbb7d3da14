"""Against R's `kmeans`, published best-known objectives, and sets with known clusters."""

import json
from pathlib import Path

import numpy as np
import oracle
import pandas as pd
import pytest
from fitting import fit, table
from sklearn import datasets

from dkm import KMeans


def shipped_cases(algorithm):
    """What r_kmeans.R found: the name, rows, start, labels and objective of each case."""
    file = Path(__file__).with_name("r_kmeans.csv")
    cases = pd.read_csv(file, comment="#", dtype=str).groupby("algorithm").get_group(algorithm)
    for case in cases.itertuples():
        rows = getattr(datasets, f"load_{case.table}")().data
        start = rows[list(map(int, case.start.split()))]
        name = f"{case.table}, k={len(start)}"
        yield name, rows, start, np.array(list(case.labels), int), float(case.wcss)


def fit_as_r(rows, start, algorithm):
    return fit(rows, init=start, algorithm=algorithm.lower(), max_iter=1000, block_rows=97)


def assert_no_good_move(rows, model):
    labels, sizes = model.labels_, np.bincount(model.labels_)
    squares, each = oracle.costs(rows, model.cluster_centers_), np.arange(len(rows))
    savings = squares[each, labels] * (sizes / np.maximum(sizes - 1, 1))[labels]
    squares[each, labels] = np.inf
    assert ((squares * sizes / (sizes + 1)).min(axis=1) >= savings * (1 - 1e-9)).all()


@pytest.mark.parametrize("algorithm", ["Lloyd", "MacQueen"])
def test_rs_starts_give_rs_labels_on_scikit_learns_tables(algorithm):
    for name, rows, start, labels, wcss in shipped_cases(algorithm):
        model = fit_as_r(rows, start, algorithm)
        assert np.array_equal(model.labels_, labels), name
        assert model.inertia_ == pytest.approx(wcss, rel=1e-12), name


def test_hartigan_wong_is_level_with_r_on_scikit_learns_tables():
    """R tries moves in another order, so the same start may lead to another optimum."""
    ratios = []
    for _, rows, start, _, wcss in shipped_cases("Hartigan-Wong"):
        model = fit_as_r(rows, start, "Hartigan-Wong")
        assert_no_good_move(rows, model)
        ratios.append(model.inertia_ / wcss)
    assert max(ratios) < 1.001


def test_hartigan_wong_stays_at_rs_optimum():
    for name, rows, start, labels, wcss in shipped_cases("Hartigan-Wong"):
        centers = np.array([rows[labels == j].mean(axis=0) for j in range(len(start))])
        model = fit_as_r(rows, centers, "Hartigan-Wong")
        assert np.array_equal(model.labels_, labels), name
        assert model.inertia_ == pytest.approx(wcss, rel=1e-12), name


def shared_cases(shared, algorithm):
    for case in json.loads((shared / "reference" / "r_kmeans.json").read_text()):
        if case["algorithm"] == algorithm:
            frame = pd.read_csv(shared / "data" / case["file"], float_precision="round_trip")
            rows = np.ascontiguousarray(frame[case["columns"]], dtype=float)
            yield case, rows, rows[case["init_rows"]]


@pytest.mark.parametrize("algorithm", ["Lloyd", "MacQueen"])
def test_rs_starts_give_rs_labels(shared, algorithm):
    for case, rows, start in shared_cases(shared, algorithm):
        model = fit_as_r(rows, start, algorithm)
        tied = case.get("ties_on_path") or case["init_ties"] or case["has_ties"]
        if tied and model.labels_.tolist() != case["labels"]:
            naive = (
                oracle.lloyd(rows, start)
                if algorithm == "Lloyd"
                else oracle.epochs(rows, start, False)
            )
            assert np.array_equal(model.labels_, naive[1]), case["dataset"]
        else:
            assert model.labels_.tolist() == case["labels"], case["dataset"]
            assert model.inertia_ == pytest.approx(case["tot_withinss"], rel=1e-9)


def test_hartigan_wong_leaves_no_good_move_and_is_level_with_r(shared):
    ratios = []
    for case, rows, start in shared_cases(shared, "Hartigan-Wong"):
        model = fit_as_r(rows, start, "Hartigan-Wong")
        assert_no_good_move(rows, model)
        if len(rows) < 400:
            naive = oracle.epochs(rows, start, True)[1]
            assert np.array_equal(model.labels_, naive), case["dataset"]
        ratios.append(model.inertia_ / case["tot_withinss"])
    assert np.exp(np.log(ratios).mean()) < 1.005


@pytest.mark.parametrize("algorithm", ["macqueen", "hartigan-wong"])
def test_sorted_rows_in_many_chunks_follow_the_oracle(shared, algorithm):
    rows = table(shared, "s1")[0][::4]
    rows = rows[np.argsort(rows[:, 0])]
    model = fit(rows, init=rows[:15], algorithm=algorithm, block_rows=25, partitions=9)
    assert np.array_equal(model.labels_, oracle.epochs(rows, rows[:15], algorithm != "macqueen")[1])


def test_the_defaults_reach_the_best_known_objectives(shared):
    gaps = []
    for name, cases in pd.read_csv(shared / "reference" / "best_known.csv").groupby("dataset"):
        rows = table(shared, name)[0]
        gaps += [
            KMeans(c.k, random_state=0).fit(rows).inertia_ / c.wcss - 1 for c in cases.itertuples()
        ]
    assert np.mean(gaps) <= -0.0006
    assert max(gaps) <= 0.01


def test_the_defaults_find_every_true_cluster(shared):
    for case in pd.read_csv(shared / "reference" / "sipu_reference.csv").itertuples():
        rows, labels = table(shared, case.dataset)
        truth = np.array([rows[labels == j].mean(axis=0) for j in range(case.k)])
        for seed in range(5):
            found = KMeans(case.k, random_state=seed).fit(rows).cluster_centers_
            assert len(set(oracle.nearest(found, truth))) == case.k, (case.dataset, seed)
            assert len(set(oracle.nearest(truth, found))) == case.k, (case.dataset, seed)
