"""What a result and its table hold."""

import csv

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from command_line import dkm, refusal, summary_of
from stores import snapshot, store
from synthetic import three_groups

from dkm import load_model
from dkm.errors import InputError
from dkm.storage import label_table

FIT = ("-k", 3, "-o", "out.zarr")
IDS = ["007", "=1+1", "+44", "-2+3", "@sum", "-5", 'a,"b"', "é"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_people(id_name="person", names=("a", "b", "c"), path="people.csv"):
    frame = pd.DataFrame(three_groups(60) * [1, 10, 100], columns=list("abc"))[list(names)]
    frame.insert(0, id_name, [*IDS, *(f"p{number}" for number in range(60 - len(IDS)))])
    frame.to_csv(path, index=False)
    return frame


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:  # noqa: PTH123
        return list(csv.reader(file))


@pytest.mark.filterwarnings("error")
def test_per_cluster_figures_match_their_definitions_after_an_early_stop():
    rows = np.random.default_rng(0).random((500, 2)) * [1, 50] + 1e6
    weights = np.arange(500) % 4 + 1.0
    np.save("weights.npy", weights)
    options = "--init forgy --max-iter 1 --scale standardize --weights weights.npy --distances"
    summary = summary_of("fit", store("data.zarr", rows), *FIT, *options.split())
    result = xr.open_zarr("out.zarr").load()
    labels = result["labels"].to_numpy()
    assert labels.dtype.kind == "i" and 0 in labels and not summary["converged"]

    def variance(members):
        mean = np.average(rows[members], axis=0, weights=weights[members])
        return np.average((rows[members] - mean) ** 2, axis=0, weights=weights[members])

    scale = np.sqrt(variance(labels >= 0))
    distances = np.linalg.norm((rows - result["centers"].to_numpy()[labels]) / scale, axis=1)
    np.testing.assert_allclose(result["distances"], distances, atol=1e-7)
    for cluster in range(3):
        members = np.flatnonzero(labels == cluster)
        np.testing.assert_allclose(result["spread"][cluster], np.sqrt(variance(members)), rtol=1e-7)
        wcss = weights[members].sum() * (variance(members) / scale**2).sum()
        assert result["wcss"][cluster] == pytest.approx(wcss)
        closest = members[np.argsort(distances[members])][: result.sizes["rank"]]
        np.testing.assert_array_equal(result["exemplars"][cluster], closest)
    squares = summary["sums_of_squares"]
    assert squares["total"] == pytest.approx(2 * weights.sum())
    assert squares["within"] == pytest.approx(result["wcss"].sum())
    assert squares["within"] + squares["between"] == squares["total"]


@pytest.mark.parametrize("id_name", ["person", "cluster", "label", "Sample / ID", "=id"])
def test_ids_reach_the_result_and_the_table_as_typed(id_name):
    frame = write_people(id_name)
    dkm("fit", "people.csv", *FIT, "--id-column", id_name, "--table", "labels.parquet")
    result, table = xr.open_zarr("out.zarr").load(), pd.read_parquet("labels.parquet")
    assert table[id_name].tolist() == frame[id_name].tolist()
    np.testing.assert_array_equal(table.iloc[:, 1], result["labels"])
    assert result["feature"].to_numpy().tolist() == ["a", "b", "c"]
    expected = frame[id_name].to_numpy()[result["exemplars"]]
    assert result["exemplar_ids"].to_numpy().tolist() == expected.tolist()


def test_a_spreadsheet_finds_no_formula_in_a_csv():
    write_people("=id")
    dkm("fit", "people.csv", *FIT, "--id-column", "=id", "--table", "labels.csv")
    cells = [row[0] for row in read_csv("labels.csv")]
    assert cells[:9] == ["'=id", "007", "'=1+1", "'+44", "'-2+3", "'@sum", "-5", 'a,"b"', "é"]


def test_new_outputs_are_added_without_a_refit(tmp_path):
    fit = ("fit", store("data.zarr", three_groups()), *FIT, "--table", "labels.csv")
    first, before = summary_of(*fit[:-2]), snapshot("out.zarr/labels")
    for extra, header in [((), 2), (("--distances",), 3), ((), 3)]:
        out, err = dkm(*fit, *extra, "--report", "report.html")
        assert "iteration" not in err and len(read_csv("labels.csv")[0]) == header
    assert summary_of(*fit) == first and snapshot("out.zarr/labels") == before
    distances = [float(row[2]) for row in read_csv("labels.csv")[1:]]
    np.testing.assert_array_equal(xr.open_zarr("out.zarr")["distances"], distances)
    assert "report.html" in out and "<html" in (tmp_path / "report.html").read_text()


def test_a_table_never_replaces_other_data(tmp_path):
    write_people()
    (tmp_path / "truth.csv").write_text('"name","label"\n"x",1\n')
    fit = ("fit", "people.csv", *FIT, "--id-column", "person", "--table")
    dkm(*fit, "labels.csv")
    before = snapshot(".")
    for table in ("people.csv", "truth.csv", "out.zarr/labels.csv"):
        assert "Choose another" in refusal(*fit, table, "--overwrite")
    assert "--overwrite" in refusal(*fit[:3], 2, "-o", "other.zarr", *fit[6:], "labels.csv")
    assert snapshot(".") == before
    with (tmp_path / "labels.csv").open("a") as file:
        file.write('"added by hand",0\n')
    edited = snapshot(".")
    assert "never replaced" in refusal(*fit, "labels.csv", "--overwrite")
    assert snapshot(".") == edited


def test_changed_ids_are_a_different_job():
    frame = write_people()
    fit = ("fit", "people.csv", *FIT, "--id-column", "person")
    dkm(*fit)
    frame.assign(person=frame["person"] + "x").to_csv("people.csv", index=False)
    assert "other IDs" in refusal(*fit)


def test_features_are_matched_by_name():
    write_people()
    dkm("fit", "people.csv", *FIT, "--id-column", "person", "--table", "fitted.csv")
    write_people(names="cab", path="shuffled.csv")
    dkm("predict", "out.zarr", "shuffled.csv", "-o", "new.zarr", "--table", "new.csv")
    assert read_csv("new.csv") == read_csv("fitted.csv")
    refit = summary_of("fit", "shuffled.csv", "-k", 3, "-o", "refit.zarr", "--init", "out.zarr")
    assert refit["drift"]["max"] < 1e-9
    write_people(names="ac", path="short.csv")
    assert "'b'" in refusal("predict", "out.zarr", "short.csv", "-o", "none.zarr")


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_cube_keeps_its_coordinates_and_its_table_is_in_row_order(monkeypatch):
    monkeypatch.setattr(label_table, "BATCH_ROWS", 25)
    monkeypatch.setattr(label_table, "READ_ROWS", 70)
    values = three_groups().reshape(4, 15, 10, 3)
    values[1, 2, 3, 0] = np.nan
    coordinates = {"time": pd.date_range("2020-01-01", periods=4), "y": np.arange(15) / 2}
    cube = xr.DataArray(values, coordinates, ("time", "y", "rank", "feature"), name="v")
    cube.to_zarr("cube.zarr", encoding={"v": {"chunks": (2, 4, 4, 3)}})
    dkm("fit", "cube.zarr/v", *FIT, "--feature-dim", "feature", "--table", "cells.parquet")
    labels = xr.open_zarr("out.zarr")["labels"].rename(input_rank="rank")
    assert labels.dims == cube.dims[:3] and labels[1, 2, 3] == -1
    assert labels["time"].equals(cube["time"]) and labels["y"].equals(cube["y"])
    expected = labels.to_dataframe("label").reset_index()
    pd.testing.assert_frame_equal(pd.read_parquet("cells.parquet"), expected, check_dtype=False)


@pytest.mark.parametrize("damage", ["flip", "delete"])
def test_a_damaged_model_is_refused(tmp_path, damage):
    dkm("fit", store("data.zarr", three_groups()), *FIT)
    chunk = tmp_path / "out.zarr/centers/c/0/0"
    content = bytearray(chunk.read_bytes())
    content[20] ^= 1
    chunk.write_bytes(content) if damage == "flip" else chunk.unlink()
    with pytest.raises(InputError, match="damaged"):
        load_model("out.zarr")


def test_a_later_format_is_refused():
    dkm("fit", store("data.zarr", three_groups()), *FIT)
    with pytest.warns(UserWarning):
        zarr.open_group("out.zarr").attrs["format_version"] = 3
        zarr.consolidate_metadata("out.zarr")
    with pytest.raises(InputError, match="format 3"):
        load_model("out.zarr")
