"""The commands as users type them, on good input and bad."""

import json
import os
import pty
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
import zarr
from command_line import dkm, refusal, start, summary_of
from distributed import Client
from oracle import nearest
from sklearn.base import clone
from stores import snapshot, store
from synthetic import three_groups

from dkm import KMeans, load_model
from dkm.progress import Display
from dkm.storage.arrays import LabelSink

FIT = ("fit", "data.zarr", "-k", 3, "-o", "out.zarr")
TIMESTAMP = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d[+-]\d{4} "


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store("data.zarr", three_groups())
    return three_groups()


def fit_with(*words):
    return (*FIT[:2], *FIT[4:], *words) if "-k" in words else (*FIT, *words)


def stored(path="out.zarr"):
    return zarr.open_group(path, mode="r")


def test_fit_prints_one_json_object_that_matches_the_result(rows):
    out, err = dkm(*FIT, "--json")
    summary, result = json.loads(out), stored()
    centers, labels = result["centers"][...], result["labels"][...]
    np.testing.assert_array_equal(labels, nearest(rows, centers))
    np.testing.assert_array_equal(result["counts"][...], np.bincount(labels))
    assert summary["inertia"] == pytest.approx(np.square(rows - centers[labels]).sum(), rel=1e-12)
    expected = {"k": 3, "n_rows": 600, "n_skipped": 0, "n_features": 3, "converged": True}
    assert summary.items() >= (expected | {"resumed_from": None}).items()
    assert summary["n_iter"] >= 1 and summary["store_reads"] >= 1 and summary["seconds"] > 0
    assert summary == result.attrs["summary"]
    assert all(re.match(TIMESTAMP, line) for line in err.splitlines())
    assert re.search(r"iteration 1  objective \d", err)
    assert sorted(os.listdir()) == ["data.zarr", "out.zarr"]  # noqa: PTH208


@pytest.mark.slow
def test_on_a_terminal_a_short_job_has_no_bar_and_no_needless_library_loads():
    leader, follower = pty.openpty()
    script = (
        "import sys, dkm.cli, dkm.progress; dkm.progress.LONG_SECONDS = 1e9; dkm.cli.main();"
        "print(*sys.modules, file=open('loaded', 'w'))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, *map(str, FIT)],
        stdout=subprocess.PIPE,
        stderr=follower,
        text=True,
        check=True,
    )
    screen = os.read(leader, 2**16).decode()
    for end in (leader, follower):
        os.close(end)
    assert "Writing labels.\r\n" in screen and not re.search(r"\d\d:\d\d:\d\d", screen)
    assert re.search(r"Rows +600\n", done.stdout) and "out.zarr" in done.stdout
    with open("loaded") as file:  # noqa: PTH123
        assert not {"sklearn", "distributed", "matplotlib", "tqdm"} & set(file.read().split())


def signal_after_the_first_step():
    Display.advance = lambda *_: signal.raise_signal(signal.SIGUSR1)


@pytest.mark.slow
def test_a_log_says_when_the_job_was_stopped(tmp_path):
    words = ("fit", tmp_path / "data.zarr", "-k", 3, "-o", tmp_path / "out.zarr")
    process = start(words, tmp_path / "log", signal_after_the_first_step)
    process.join()
    assert process.exitcode == 75
    assert re.search(f"{TIMESTAMP}dkm: stopped by SIGUSR1", (tmp_path / "log").read_text())


def test_demo_finds_its_groups_and_replaces_nothing():
    summary = summary_of("demo", "-o", "demo")
    assert summary["n_rows"] == 2_000_000
    # Noise of standard deviation 3 in 4 features is all that is left.
    assert summary["inertia"] / summary["n_rows"] == pytest.approx(4 * 3**2, rel=0.03)
    assert "to be free" in refusal("demo", "-o", "demo")


def test_both_fronts_give_the_same_bits_on_threads_and_workers(shared, cluster):
    pixels = np.load(shared / "data/landsat_rgb.npz")["image"].reshape(3, -1).T
    digits = np.load(shared / "data/mnist_test.npz")["X"]
    for name, rows in {"pixels": pixels, "digits": digits}.items():
        store(name, rows, len(rows) // 7)
        job = ("fit", name, "-k", 10, "--init", "forgy", "--max-iter", 8)
        model = KMeans(10, init="forgy", max_iter=8, random_state=0).fit(name)
        with Client(cluster):
            assert clone(model).fit(name).inertia_ == model.inertia_
        for number, where in enumerate([(), ("--scheduler", cluster.scheduler_address)]):
            assert summary_of(*job, "-o", f"{name}{number}", *where)["inertia"] == model.inertia_
            result = stored(f"{name}{number}")
            np.testing.assert_array_equal(result["centers"][...], model.cluster_centers_)
            np.testing.assert_array_equal(result["labels"][...], model.labels_)


def spoil(value):
    rows = three_groups()
    rows[599, 1] = value
    store("data.zarr", rows)


def damage_a_chunk():
    with open("data.zarr/c/1/0", "r+b") as file:  # noqa: PTH123
        file.truncate(100)


@pytest.mark.parametrize(
    ("prepare", "words", "cause"),
    [
        (lambda: store("data.zarr", np.eye(3)[np.arange(99) % 3]), ("-k", 5), r"5.*3|3.*5"),
        (lambda: None, ("-k", 601), r"601.*600|600.*601"),
        (lambda: spoil(np.nan), ("--missing", "error"), r"(?i)row 599"),
        (lambda: spoil(np.inf), (), r"(?i)infinit"),
        (
            lambda: zarr.create_array("data.zarr", shape=(9, 2), dtype=str, overwrite=True),
            (),
            "text",
        ),
        (lambda: store("data.zarr", np.empty((0, 3))), (), r"no rows|empty"),
        (lambda: os.rename("data.zarr", "gone"), (), "does not exist"),  # noqa: PTH104
        (damage_a_chunk, (), r"(?i)damaged"),
        (lambda: None, ("--init", "kmeans++"), r"Did you mean 'k-means\+\+'"),
        (lambda: np.save("c.npy", np.ones((2, 3))), ("--init", "c.npy"), r"\(2, 3\).*clusters 3"),
        (lambda: None, ("--init", "data.zarr"), "not a result"),
        (lambda: None, ("--table", "labels.xlsx"), r"\.parquet or \.csv"),
        (lambda: None, ("--feature-dim", "y", "--feature-dim=x"), "twice, as y and as x"),
        (lambda: None, ("--columns", "a", "--columns", "b"), "twice.*commas"),
        (lambda: None, ("--output", "other.zarr"), "--output is given twice"),
        (lambda: None, ("--memory", "1kB"), r"(?i)memory|budget"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(prepare, words, cause):
    prepare()
    before = snapshot(".")
    assert re.search(cause, refusal(*fit_with(*words)))
    assert snapshot(".") == before and not os.path.lexists("out.zarr.partial")


@pytest.mark.parametrize(
    "output", ["data.zarr", "data.zarr/inside", ".", "other.zarr", "folder", "folder/notes.txt"]
)
def test_an_output_that_holds_anything_else_is_never_replaced(tmp_path, output):
    zarr.create_group("other.zarr").create_array("centers", data=np.ones((3, 3)))
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/notes.txt").write_text("mine")
    before = snapshot(".")
    assert re.search("Choose another|Name a new", refusal(*FIT[:-1], output, "--overwrite"))
    assert snapshot(".") == before


def test_labels_that_never_arrive_fail_the_job(monkeypatch):
    """As when workers write to disks of their own."""
    with monkeypatch.context() as patch:
        patch.setattr(LabelSink, "write", lambda *args: [])
        assert "all workers share" in dkm(*FIT, status=1)[1] and not os.path.lexists("out.zarr")
    assert summary_of(*FIT)["resumed_from"] is not None


def test_running_out_of_memory_is_one_message(monkeypatch):
    monkeypatch.setattr(LabelSink, "write", lambda *args: np.empty(2**60, np.uint8))
    err = dkm(*FIT, status=1)[1]
    assert err.endswith("Lower --memory, or run where more memory is free.\n")
    assert "Traceback" not in err and not os.path.lexists("out.zarr")


def test_missing_rows_are_skipped_and_counted():
    spoil(np.nan)
    assert "599 used; 1 skipped" in dkm(*FIT)[0]
    assert np.flatnonzero(stored()["labels"][...] == -1).tolist() == [599]


def test_the_same_job_again_does_nothing_wherever_the_data_is():
    first = summary_of(*FIT)
    before = {path: path.stat().st_mtime_ns for path in snapshot("out.zarr")}
    store("moved.zarr", three_groups(), chunk_rows=77)
    for words in (FIT, (*FIT, "--overwrite", "--memory", "1GB"), ("fit", "moved.zarr", *FIT[2:])):
        assert summary_of(*words) == first
    assert {path: path.stat().st_mtime_ns for path in snapshot("out.zarr")} == before


@pytest.mark.parametrize(
    ("prepare", "words", "difference"),
    [
        (lambda: None, ("-k", 4), "k was 3, and is now 4"),
        (lambda: None, ("--seed", 1), "--seed was 0, and is now 1"),
        (lambda: None, ("--scale", "center"), "--scale was unset, and is now center"),
        (lambda: spoil(0.5), (), "other values"),
        (
            lambda: store("data.zarr", three_groups(601)),
            (),
            "shape was 600 x 3, and is now 601 x 3",
        ),
    ],
)
def test_a_different_job_needs_overwrite(prepare, words, difference):
    dkm(*FIT)
    prepare()
    before = snapshot("out.zarr")
    assert difference in refusal(*fit_with(*words))
    assert snapshot("out.zarr") == before
    dkm(*fit_with(*words), "--overwrite")
    assert "already holds" in dkm(*fit_with(*words))[1]


def test_a_failed_replacement_keeps_the_old_result():
    dkm(*FIT)
    before = snapshot("out.zarr")
    refusal(*fit_with("-k", 9999), "--overwrite")
    assert snapshot("out.zarr") == before


@pytest.mark.parametrize("chunk", ["labels/c/0", "centers/c/0/0"])
def test_a_lost_chunk_is_noticed_and_rewritten(tmp_path, rows, chunk):
    dkm(*FIT)
    (tmp_path / "out.zarr" / chunk).unlink()
    assert "damaged" in refusal(*FIT)
    dkm(*FIT, "--overwrite")
    np.testing.assert_array_equal(stored()["labels"][...], nearest(rows, stored()["centers"][...]))


def test_predict_labels_new_rows_in_one_read():
    dkm(*FIT, "--scale", "standardize")
    new = three_groups(333, seed=1)
    new[5] = np.nan
    np.save("new.npy", new)
    predict = ("predict", "out.zarr", "new.npy", "-o", "labels.zarr")
    summary = summary_of(*predict)
    assert (summary["n_rows"], summary["n_skipped"], summary["store_reads"]) == (332, 1, 1)
    expected = nearest(new, stored()["centers"][...])
    expected[5] = -1
    np.testing.assert_array_equal(stored("labels.zarr")["labels"][...], expected)
    assert summary_of(*predict, "--distances") == summary and "distances" in stored("labels.zarr")
    np.save("new.npy", new + 1)
    assert "other values" in refusal(*predict)
    assert "only labels" in refusal("predict", "labels.zarr", "new.npy", "-o", "more.zarr")
    assert "would change" in refusal(*predict[:-1], "out.zarr", "--overwrite")
    np.save("new.npy", new[:, :2])
    assert "2 features, but the model has 3" in refusal(*predict, "--overwrite")


def test_predict_reads_a_cube_as_the_fit_did():
    cube = three_groups().T.reshape(3, 20, 30)
    cube[:, 0, 0] = -9999
    np.save("cube.npy", cube)
    dkm("fit", "cube.npy", *FIT[2:], "--feature-dim", 0, "--nodata", -9999)
    assert summary_of("predict", "out.zarr", "cube.npy", "-o", "again.zarr")["n_skipped"] == 1
    np.testing.assert_array_equal(stored("again.zarr")["labels"][...], stored()["labels"][...])
    np.save("square.npy", stored()["centers"][...][[1, 2, 0]])  # axis 0 fits too, but is wrong
    dkm("predict", "out.zarr", "square.npy", "-o", "flat.zarr")
    assert stored("flat.zarr")["labels"][...].tolist() == [1, 2, 0]


def test_a_refit_keeps_cluster_numbers_and_reports_drift(rows):
    dkm(*FIT)
    store("later.zarr", rows + np.array([0.3, 0.0, 0.4]))
    refit = ("fit", "later.zarr", "-k", 3, "-o", "next.zarr", "--init", "out.zarr")
    assert "Drift       mean 0.5, most 0.5" in dkm(*refit)[0]
    assert summary_of(*refit)["drift"]["clusters"] == pytest.approx([0.5] * 3)
    np.testing.assert_array_equal(stored("next.zarr")["labels"][...], stored()["labels"][...])


def test_method_options_reach_the_engine(rows):
    weights = np.arange(600) % 3
    np.save("weights.npy", weights)
    np.save("start.npy", rows[:3])
    options = "--algorithm macqueen --metric cosine --sample 0.5 --max-iter 2 --seed 4"
    dkm(*FIT, *options.split(), "--weights", "weights.npy", "--init", "start.npy")
    model = KMeans(
        3, algorithm="macqueen", metric="cosine", sample=0.5, max_iter=2, random_state=4
    ).set_params(init=rows[:3])
    model.fit(rows, sample_weight=weights)
    np.testing.assert_array_equal(load_model("out.zarr").cluster_centers_, model.cluster_centers_)


def test_converted_data_gives_the_same_result_and_is_safe_from_a_fit(rows):
    np.save("rows.npy", rows)
    convert = ("convert", "rows.npy", "-o", "converted.zarr")
    assert summary_of(*convert) == summary_of(*convert)
    converted = summary_of("fit", "converted.zarr", "-k", 3, "-o", "second.zarr")
    assert converted["inertia"] == summary_of(*FIT)["inertia"]
    assert "never replaced" in refusal(*FIT[:-1], "converted.zarr", "--overwrite")
    np.save("rows.npy", rows + 1)
    assert "--overwrite" in refusal(*convert)
    dkm(*convert, "--overwrite")
