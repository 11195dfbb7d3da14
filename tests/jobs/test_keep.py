"""`--keep` carries an input's columns into the table, and never changes the job."""

import datetime
import math
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import xarray as xr
from command_line import dkm, refusal, summary_of
from hypothesis import given
from hypothesis import strategies as st

from dkm.boxes import split_span
from dkm.storage.row_columns import regroup, varying_bytes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FIT = ("-k", 2, "--init", "forgy", "-o", "r.zarr")


@pytest.fixture(autouse=True)
def random(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return np.random.default_rng(0)


def kept(path, names, *options):
    dkm("fit", path, *FIT, "--table", "t.parquet", "--keep", names, *options)
    return pq.read_table("t.parquet")


def passages(random, n=60):
    return pa.table(
        {
            "id": [f"{i:03}" for i in range(n)],
            "text": pa.array([None if i == 3 else f"=line\n{i}" for i in range(n)], "large_string"),
            "label": pa.array([f"kind {i % 3}" for i in range(n)]).dictionary_encode(),
            "count": [None if i % 7 == 0 else 2**60 + i for i in range(n)],
            "day": [datetime.date(2024, 1, 1 + i % 28) for i in range(n)],
            "tags": [["a"] * (i % 3) for i in range(n)],
            "image": [{"bytes": b"x" * i, "path": None} for i in range(n)],
            "vector": list(random.normal(size=(n, 3))),
        }
    )


def test_parquet_columns_keep_their_values(random):
    table = passages(random)
    Path("parts").mkdir()
    for n, part in enumerate([table[:25], table[:0], table[25:]]):
        pq.write_table(part, f"parts/{n}.parquet", row_group_size=9)
    names = ["image", "text", "label", "count", "day", "tags", "vector"]
    found = kept("parts", ",".join([*names, "id"]), "--id-column", "id")
    assert found.select(["id", *names]).to_pydict() == table.to_pydict()
    assert found.column_names[-8:] == [*names, "cluster_label"]


def test_files_that_differ_in_a_kept_column():
    Path("parts").mkdir()
    for n, note in enumerate([pa.array([1, 2], "int8"), None, pa.array([0.5, 1.5])]):
        columns = {"x": [n, 9.5]} | ({} if note is None else {"note": note})
        pq.write_table(pa.table(columns), f"parts/{n}.parquet")
    found = kept("parts", "note", "--columns", "x")
    assert found["note"].to_pylist() == [1, 2, None, None, 0.5, 1.5]
    pq.write_table(pa.table({"x": [1.0], "note": [[1]]}), "parts/3.parquet")
    words = "--columns", "x", "--table", "u.parquet", "--keep", "note"
    assert "Cannot keep 'note'" in refusal("fit", "parts", *FIT, *words)


def test_a_text_file_keeps_codes_as_text_and_numbers_as_numbers():
    Path("in.csv").write_text(
        "Name;zip;age;share;land;x\n"
        "=1+1;01234;30;0,5;NA;1,5\n;;;;;\n Zoë ;99999;;2;NA;2\n-;10115;NA;-1e-3;NA;9\n",
        "utf-8-sig",
    )
    found = kept("in.csv", "name,zip,age,share,land,x", "--columns", "x").drop(["row", "label"])
    assert found.to_pydict() == {
        "Name": ["=1+1", " Zoë ", "-"],
        "zip": ["01234", "99999", "10115"],
        "age": [30, None, None],
        "share": [0.5, 2, -0.001],
        "land": ["NA"] * 3,
        "x": [1.5, 2, 9],
    }
    dkm("fit", "in.csv", *FIT, "--columns", "x", "--table", "t.csv", "--keep", "name,zip")
    assert Path("t.csv").read_text("utf-8").splitlines()[1].startswith('0,"\'=1+1","01234",')


def test_a_space_after_every_separator_is_no_part_of_kept_text():
    Path("in.csv").write_text("x, city, y\n1, Lyon, 2\n3, São Paulo, 4\n", "utf-8")
    assert kept("in.csv", "city")["city"].to_pylist() == ["Lyon", "São Paulo"]


def test_a_csv_table_escapes_every_kind_of_text_and_refuses_lists(random):
    table = passages(random)
    pq.write_table(table.append_column("=f", table["text"].dictionary_encode()), "in.parquet")
    fit = "fit", "in.parquet", *FIT, "--table", "t.csv", "--keep"
    assert "'tags'" in refusal(*fit, "tags") and not Path("r.zarr").exists()
    dkm(*fit, "text,=f")
    assert pd.read_csv("t.csv").loc[0, ["text", "'=f"]].tolist() == ["'=line\n0"] * 2


def test_it_is_added_to_a_finished_job_and_follows_the_input(random):
    frame = pd.DataFrame({"x": random.normal(size=20), "year": [2020, 2021] * 10, "note": "old"})
    frame.to_parquet("in.parquet")
    first = summary_of("fit", "in.parquet", *FIT, "--table", "t.parquet")
    assert kept("in.parquet", "year,note")["year"].to_pylist() == frame.year.tolist()
    written = Path("t.parquet").stat().st_mtime_ns
    assert (
        summary_of("fit", "in.parquet", *FIT, "--table", "t.parquet", "--keep", "year,note")
        == first
    )
    assert Path("t.parquet").stat().st_mtime_ns == written
    frame.assign(note="new").to_parquet("in.parquet")
    assert set(kept("in.parquet", "year,note")["note"].to_pylist()) == {"new"}
    dkm("predict", "r.zarr", "in.parquet", "-o", "p.zarr", "--table", "p.csv", "--keep", "note")
    assert set(pd.read_csv("p.csv").note) == {"new"}


def test_mistakes_are_refused_before_the_fit(random):
    pq.write_table(passages(random), "in.parquet")
    assert "'text'" in refusal("fit", "in.parquet", *FIT, "--table", "t.csv", "--keep", "txet")
    assert "--table" in refusal("fit", "in.parquet", *FIT, "--keep", "text")
    assert not Path("r.zarr").exists()


@pytest.mark.parametrize("path", ["cube.zarr", "cube.zarr/values", "cube.nc/values"])
def test_a_cube_keeps_variables_coordinates_and_bands(random, path):
    values, height = random.normal(size=(2, 3, 4)), random.normal(size=(4, 3)).round(1)
    height[1, 2] = np.nan
    cube = xr.Dataset(
        {"values": (("band", "y", "x"), values), "height": (("x", "y"), height)},
        {"band": ["red", "nir"], "seen": ("y", pd.date_range("2024", periods=3))},
    ).assign(street=("x", list("abcd")))
    cube.height.encoding = {"dtype": "i2", "scale_factor": 0.1, "_FillValue": -99}
    cube.to_zarr("cube.zarr")
    cube.to_netcdf("cube.nc")
    options = ("--columns", "values") if path == "cube.zarr" else ()
    found = kept(path, "height,seen,street,nir", *options).to_pandas()
    np.testing.assert_allclose(found.height, height.T.ravel())
    assert found.seen.tolist() == pd.date_range("2024", periods=3).repeat(4).tolist()
    assert found.street.tolist() == list("abcd") * 3
    assert found.nir.tolist() == values[1].ravel().tolist()


def test_anndata_keeps_annotations_and_genes(random):
    counts = random.poisson(1, (6, 3)).astype("f4")
    obs = pd.DataFrame({"type": pd.Categorical(["B", None, "T"] * 2), "ok": [True, False] * 3})
    cells = anndata.AnnData(scipy.sparse.csr_matrix(counts), obs.set_axis(list("abcdef")))
    cells.var_names = ["CD4", "CD8", "CD19"]
    cells.write_h5ad("cells.h5ad")
    dkm("fit", "cells.h5ad", *FIT)
    assert kept("cells.h5ad", "type,ok,CD8").drop(["label"]).to_pydict() == {
        "obs_names": list("abcdef"),
        "type": ["B", None, "T"] * 2,
        "ok": [True, False] * 3,
        "CD8": counts[:, 1].tolist(),
    }


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.data())
def test_a_span_of_rows_as_boxes(shape, data):
    start = data.draw(st.integers(0, math.prod(shape)))
    stop = data.draw(st.integers(start, math.prod(shape)))
    cells = np.arange(math.prod(shape)).reshape(shape)
    found = [n for box in split_span(shape, start, stop) for n in cells[box].ravel()]
    assert found == list(range(start, stop))


@given(st.lists(st.lists(st.integers(0, 12), min_size=1), min_size=1))
def test_row_groups_depend_on_the_rows_alone(batches):
    expected = [[]]
    for length in (n for batch in batches for n in batch):
        if expected[-1] and (len(expected[-1]) == 4 or sum(expected[-1]) + length > 10):
            expected.append([])
        expected[-1].append(length)
    tables = (pa.table({"a": [[{"b": "x" * n}] for n in batch]}) for batch in batches)
    assert [varying_bytes(t.columns).tolist() for t in regroup(tables, 4, 10)] == expected
