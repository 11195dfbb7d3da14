"""Results and checkpoints that version 0.1.0 wrote. released/make_archive.py made them."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import zarr
from command_line import dkm, summary_of
from released.make_archive import ARCHIVE, FINISHED, UNFINISHED, captions, digest, write_noise
from stores import snapshot

from dkm import load_model

INPUTS = {name: command.split()[1] for name, command in FINISHED.items() if name != "labels.zarr"}
INPUTS["saved.zarr"] = "people.csv"


@pytest.fixture(autouse=True)
def expected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(ARCHIVE) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
        archive.extractall()
    return json.loads(Path("expected.json").read_text())


def labels_of(result):
    return zarr.open_array(f"{result}/labels", mode="r")[...]


@pytest.mark.parametrize("name", INPUTS)
def test_an_old_model_predicts_its_own_labels(name):
    dkm("predict", name, INPUTS[name], "-o", "new.zarr")
    np.testing.assert_array_equal(labels_of("new.zarr"), labels_of(name))
    np.testing.assert_array_equal(load_model(name).predict(INPUTS[name]), labels_of(name))


@pytest.mark.parametrize("name", ["csv.zarr", "cube.zarr", "sweep.zarr"])
@pytest.mark.slow
def test_an_old_result_gives_its_report(name, expected):
    dkm("report", name, "-o", "report.html")
    assert captions(Path("report.html").read_text()) == expected[name]["captions"]


@pytest.mark.parametrize("name", FINISHED)
def test_an_old_result_counts_as_done(name):
    before = snapshot(name)
    assert "already holds" in dkm(*FINISHED[name].split(), "-o", name)[1]
    assert snapshot(name) == before


def test_an_old_sweep_gains_outputs_and_can_be_replaced():
    words = (*FINISHED["sweep.zarr"].split(), "-o", "sweep.zarr")
    before = digest("sweep.zarr")
    dkm(*words, "--distances", "--table", "labels.csv")
    assert digest("sweep.zarr") == before and Path("sweep.zarr/k4/distances").is_dir()
    assert load_model("sweep.zarr", k=4).plot("silhouette").axes
    fewer = ["2:3" if word == "2:4" else word for word in words]
    assert len(summary_of(*fewer, "--overwrite")["results"]) == 2


@pytest.mark.parametrize("name", UNFINISHED)
def test_an_old_checkpoint_resumes_to_the_bits_of_an_uninterrupted_run(name, expected):
    write_noise()
    resumed = summary_of(*UNFINISHED[name][0].split(), "-o", name)["resumed_from"]
    assert resumed == expected[name]["iteration"]
    assert digest(name) == expected[name]["digest"]
    assert not Path(f"{name}.partial").exists()
