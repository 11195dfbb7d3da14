"""The recommended k, and the cautions that go with it."""

import json

import numpy as np
import pandas as pd
import pytest
from command_line import dkm
from stores import store
from synthetic import three_groups

from dkm import sweep

TRUE_K = {"s1": 15, "s2": 15, "s3": 15, "s4": 15, "a1": 20, "a2": 35, "a3": 50, "d31": 31}
TRUE_K |= {"unbalance": 8, "ruspini": 4, "faithful": 2}


def grid(side, n_rows=1_500):
    rng = np.random.default_rng(0)
    return 9.0 * rng.integers(side, size=(n_rows, 2)) + rng.normal(size=(n_rows, 2))


@pytest.mark.parametrize(("name", "k"), TRUE_K.items())
def test_labelled_sets_get_their_true_k(shared, name, k):
    features = json.loads((shared / "data/datasets.json").read_text())[name]["features"]
    rows = pd.read_csv(shared / f"data/{name}.csv.gz")[features]
    found = sweep(rows, range(2, 2 * k + 1))
    assert (found.best_k, found.has_clusters) == (k, True)


@pytest.mark.parametrize("shape", [(100, 2), (3_000, 1), (3_000, 2), (3_000, 10), (300, 100)])
@pytest.mark.parametrize("draw", ["uniform", "normal", "laplace"])
def test_one_cloud_has_no_clusters(draw, shape):
    found = sweep(getattr(np.random.default_rng(0), draw)(size=shape), "2:12")
    assert found.has_clusters is False
    assert "no clusters" in found.cautions[0]


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_overlapping_digits_are_not_dismissed_as_noise(shared, metric):
    rows = np.load(shared / "data/mnist_test.npz")["X"][:3_000]
    assert sweep(rows, "4:12:4", metric=metric).has_clusters is not False


def test_a_skewed_cloud_is_not_said_to_have_clusters():
    found = sweep(np.random.default_rng(0).lognormal(0, 1.5, (3_000, 3)), "2:10")
    assert found.has_clusters is None and "not distinct" in found.cautions[0]


def test_chance_clumps_in_a_short_column_are_not_clusters():
    for seed in range(8):
        assert not sweep(np.random.default_rng(seed).random((150, 1)), "2:30").has_clusters


def test_the_command_line_says_when_there_are_no_clusters(tmp_path):
    path = store(tmp_path / "rows", np.random.default_rng(0).normal(size=(500, 2)))
    text, _ = dkm("sweep", path, "-k", "2:4", "-o", tmp_path / "out")
    assert "No clusters found" in text and "Best k" not in text and "<- best" not in text


def test_one_cluster_is_chosen_only_for_one_cloud():
    assert sweep(np.random.default_rng(0).normal(size=(500, 2)), "1:6").best_k == 1
    assert sweep(three_groups(), "1:6").best_k == 3


def test_a_group_too_rare_for_the_sample_is_still_a_cluster():
    rows = np.random.default_rng(0).normal(size=(100_000, 2))
    rows[:20] += 1_000
    found = sweep(rows, "2:5")
    assert (found.best_k, found.has_clusters) == (2, True)


def test_a_clear_answer_inside_the_range_has_no_caution():
    found = sweep(grid(3), "2:14")
    assert (found.best_k, found.cautions, found.summary["at_edge"]) == (9, [], False)


@pytest.mark.parametrize(("k", "advice"), [("2:9", "larger"), ("9:15", "smaller")])
def test_the_edge_of_the_range_is_flagged(k, advice):
    found = sweep(grid(3), k)
    assert (found.best_k, found.summary["at_edge"]) == (9, True)
    assert f"edge of the range. Try {advice}" in found.cautions[-1]


def test_a_range_that_stops_short_is_flagged():
    assert any("Try larger" in caution for caution in sweep(grid(5), "2:18").cautions)


def test_groups_of_clusters_make_the_indices_disagree():
    groups = 80.0 * np.random.default_rng(1).integers(2, size=(1_500, 2))
    found = sweep(grid(2) + groups, "2:24")
    assert {4, 16} <= set(found.choices.values())
    other = 20 - found.best_k
    assert any("disagree" in line and f"Look at k={other}" in line for line in found.cautions)


def test_a_stepped_range_finds_the_true_k():
    assert sweep(grid(4), "4:40:4").best_k == 16


@pytest.mark.parametrize(
    ("name", "k", "found"), [("usarrests", 4, None), ("wine", 3, True), ("penguins", 2, True)]
)
def test_textbook_tables_get_one_answer_whatever_the_seed(shared, name, k, found):
    features = json.loads((shared / "data/datasets.json").read_text())[name]["features"]
    rows = pd.read_csv(shared / f"data/{name}.csv.gz")[features].dropna()
    for seed in range(3):
        one = sweep(rows, "1:10", scale="standardize", random_state=seed)
        assert (one.best_k, one.has_clusters) == (k, found)


def overlapping(n_rows, n_features):
    """Two groups, 2.6 standard deviations apart."""
    rows = np.random.default_rng(0).normal(size=(n_rows, n_features))
    rows[::2, 0] += 2.6
    return rows


@pytest.mark.parametrize("shape", [(180, 2), (400, 2), (1_000, 10)])
def test_overlapping_groups_get_their_k_on_weak_evidence(shape):
    found = sweep(overlapping(*shape), "1:8")
    assert (found.best_k, found.has_clusters) == (2, None)
    assert "evidence is weak" in found.cautions[0]


@pytest.mark.parametrize("shape", [(300, 2), (3_000, 5), (500, 40)])
@pytest.mark.parametrize("draw", ["uniform", "normal"])
def test_a_stretched_and_tilted_cloud_has_no_clusters(draw, shape):
    rng, d = np.random.default_rng(0), shape[1]
    turn = np.linalg.qr(rng.normal(size=(d, d)))[0]
    rows = getattr(rng, draw)(size=shape) * np.linspace(1, 4, d) @ turn
    assert sweep(rows, "2:8").has_clusters is False


def test_directions_from_one_cloud_have_no_clusters():
    rows = np.random.default_rng(0).normal(size=(1_000, 6))
    assert sweep(rows, "2:8", metric="cosine").has_clusters is False


def test_weights_can_make_groups_of_even_rows():
    rows = np.random.default_rng(0).uniform(-3, 6, (1_500, 1))
    weights = np.exp(-(rows[:, 0] ** 2) / 2) + np.exp(-((rows[:, 0] - 3) ** 2) / 2)
    assert sweep(rows, "2:6").has_clusters is False
    assert sweep(rows, "2:6", sample_weight=weights).has_clusters is not False


def test_the_terminal_explains_the_vote_and_names_the_method(tmp_path):
    path = store(tmp_path / "rows", overlapping(400, 2))
    text, _ = dkm("sweep", path, "-k", "2:5", "--scale", "center", "-o", tmp_path / "out")
    assert "Best k: 2, on weak evidence" in text and "half as many to its second" in text
    assert "Elbow (3)" in text and "lloyd, euclidean metric, features centred" in text
