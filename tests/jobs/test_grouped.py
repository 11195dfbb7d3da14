"""`--grouped` holds the rows as a naive sort would order them, however they are cut up."""

import os
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path

import anndata
import dask.config
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import rioxarray
import scipy.sparse
import xarray as xr
import zarr
from command_line import dkm, refusal, start, summary_of
from hypothesis import given
from hypothesis import strategies as st
from stores import snapshot

from dkm.engine import grouping
from dkm.jobs import grouped
from dkm.readers import open_source
from dkm.settings import Settings
from dkm.storage import sorting
from dkm.storage.paths import StoragePath
from dkm.storage.result_reading import read_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

QUICK = ("--init", "forgy", "--max-iter", 2, "--distances")
FIT = ("fit", "rows.npy", "-k", 5, *QUICK, "-o", "r.zarr")


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    """With many ties, and a few missing rows."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(grouping, "_SMALLEST_FILE", 20_000)
    rows = np.random.default_rng(0).integers(0, 9, (3000, 3)).astype("f4")
    rows[::97, 1] = np.nan
    np.save("rows.npy", rows)
    return rows


@pytest.fixture
def cramped(monkeypatch):
    """Runs of some hundred rows, which take several rounds to merge."""

    def cramp():
        for name in ("_LEAST_SORTED", "_MOST_SORTED"):
            monkeypatch.setattr(grouping, name, 10_000)
        monkeypatch.setattr(sorting, "FAN_IN", 3)

    return cramp


def files_of(folder="g"):
    return sorted(Path(folder).iterdir())


def contents(folder):
    return {path.name: path.read_bytes() for path in files_of(folder)}


def check(rows, result="r.zarr", folder="g", per_cluster=None):
    """Returns the table, and the number of each of its rows."""
    stored = zarr.open_group(result)
    labels, distances = (stored[name][:].ravel().tolist() for name in ("labels", "distances"))
    keys, clusters = zip(labels, distances, range(len(rows)), strict=True), {}
    for label, _, row in sorted(key for key in keys if key[0] >= 0):
        clusters.setdefault(label, []).append(row)
    order = [row for members in clusters.values() for row in members[:per_cluster]]
    table = pa.concat_tables(map(pq.read_table, files_of(folder)))
    assert table["label"].to_pylist() == [labels[row] for row in order]
    assert table["distance"].to_pylist() == [distances[row] for row in order]
    assert table["features"].type == pa.list_(pa.from_numpy_dtype(rows.dtype))
    np.testing.assert_array_equal(np.stack(table["features"].to_numpy()), rows[order])
    return table, order


@given(
    st.lists(
        st.tuples(
            st.sampled_from([0, 1, 2, 2**24 - 1]),
            st.sampled_from([0.0, 5e-324, 1.0, 1 + 2**-52, 1 + 2**-51, 1e300]) | st.floats(0, 9),
        ),
        min_size=1,
    ),
    st.randoms(),
)
def test_the_order_of_any_keys(pairs, random):
    numbers = random.sample(range(10**12), len(pairs))
    keys = [(label, distance, n) for (label, distance), n in zip(pairs, numbers, strict=True)]
    table = pa.table(list(map(list, zip(*keys, strict=True))), sorting.KEY_COLUMNS)
    order = sorting.sort_order(table)
    assert [keys[n] for n in order] == sorted(keys)
    assert np.argsort(sorting.keys_at(table, np.arange(len(keys)))).tolist() == order.tolist()


@pytest.mark.parametrize("per_cluster", [None, 1, 400, 2**62])
@pytest.mark.parametrize("k", [1, 5, 500])
def test_the_same_files_whatever_the_memory(rows, cramped, k, per_cluster):
    fit = "fit", "rows.npy", "-k", k, *QUICK, "-o", "r.zarr"
    fit += ("--per-cluster", per_cluster) if per_cluster else ()
    dkm(*fit, "--grouped", "g")
    table, order = check(rows, per_cluster=per_cluster)
    assert table.column_names == ["row", "label", "distance", "features"]
    assert table["row"].to_pylist() == order
    assert per_cluster or len(files_of()) > 3
    cramped()
    dkm(*fit, "--grouped", "h")
    assert contents("h") == contents("g")


@pytest.mark.parametrize(
    "options",
    [
        ("--metric", "cosine"),
        ("--metric", "manhattan"),
        ("--scale", "standardize"),
        ("--sample", 99),
    ],
)
def test_distances_are_the_results_and_features_the_inputs(rows, options):
    dkm(*FIT, *options, "--grouped", "g")
    check(rows)


@pytest.mark.parametrize("dtype", ["f2", "f8", "u1", "i8"])
def test_features_keep_their_type(rows, dtype):
    np.save("rows.npy", rows := np.nan_to_num(rows).astype(dtype))
    dkm(*FIT, "--grouped", "g")
    check(rows)


def write_passages(rows):
    columns = {
        "id": [f"{n:05}" for n in range(len(rows))],
        "text": [None if n % 5 == 0 else "=" * (n % 90) for n in range(len(rows))],
        "features": list(rows),
    }
    Path("parts").mkdir()
    for n, part in enumerate(pa.table(columns).to_batches(1100)):
        pq.write_table(pa.table(part), f"parts/{n}.parquet", row_group_size=250)
    return columns


PASSAGES = ("fit", "parts", "-k", 5, *QUICK, "-o", "r.zarr", "--id-column", "id", "--keep", "text")


def test_it_has_the_columns_of_the_table(rows, cramped):
    columns = write_passages(rows)
    cramped()
    dkm(*PASSAGES, "--table", "t.parquet", "--grouped", "g")
    table, order = check(rows)
    assert table["text"].to_pylist() == [columns["text"][row] for row in order]
    assert table.drop(["features"]).equals(pq.read_table("t.parquet").take(order))


@pytest.mark.slow
def test_workers_write_the_same_files(rows, cramped, cluster):
    write_passages(rows)
    dkm(*PASSAGES, "--grouped", "g")
    cramped()
    dkm(*PASSAGES, "--grouped", "h", "--scheduler", cluster.scheduler_address)
    assert contents("h") == contents("g")


def test_a_cube_in_tiles(rows, cramped):
    cube = xr.Dataset(
        {"values": (("y", "x", "band"), rows.reshape(50, 60, 3)), "zone": ("x", np.arange(60) % 7)},
        {"y": -0.5 * np.arange(50)},
    )
    cube.chunk(y=16, x=25).to_zarr("cube.zarr")
    cramped()
    with dask.config.set({"dkm.block-rows": 400}):
        words = "-k", 4, *QUICK, "-o", "r.zarr", "--grouped", "g", "--keep", "zone"
        dkm("fit", "cube.zarr/values", *words)
    table, order = check(rows)
    y, x = np.divmod(order, 60)
    found = table.select(["y", "x", "zone"]).to_pydict()
    assert found == {"y": list(-0.5 * y), "x": list(x), "zone": list(x % 7)}


def test_sparse_rows_are_written_in_full(rows, cramped):
    rows[rows < 6] = 0
    anndata.AnnData(scipy.sparse.csr_matrix(rows)).write_h5ad("cells.h5ad")
    cramped()
    dkm("fit", "cells.h5ad", "-k", 4, *QUICK, "-o", "r.zarr", "--grouped", "g")
    table, order = check(rows)
    assert table["obs_names"].to_pylist() == list(map(str, order))


@pytest.mark.parametrize("kind", ["npy", "csv", "jsonl", "arrow"])
def test_many_files_with_metadata(rows, cramped, kind):
    rows = np.nan_to_num(rows[:600]).astype("f8") + 0.5
    Path("parts").mkdir()
    for n, part in enumerate(np.split(rows, [100, 101, 350])):
        frame = pd.DataFrame(part, columns=list("abc")).assign(note=f"file {n}")
        write = {
            "npy": partial(np.save, arr=part),
            "csv": partial(frame.to_csv, index=False),
            "jsonl": partial(frame.to_json, orient="records", lines=True),
            "arrow": frame.to_feather,
        }
        write[kind](f"parts/{n}.{kind}")
    pd.DataFrame({"url": [f"u{n}" for n in range(600)]}).to_parquet("meta.parquet")
    cramped()
    keep = "--metadata", "meta.parquet", "--keep", "url" if kind == "npy" else "url,note"
    dkm("fit", "parts", "-k", 4, *QUICK, "-o", "r.zarr", "--grouped", "g", *keep)
    table, order = check(rows)
    numbers = np.searchsorted([100, 101, 350], order, "right")
    assert table["url"].to_pylist() == [f"u{row}" for row in order]
    assert table["file"].to_pylist() == [f"{n}.{kind}" for n in numbers]
    assert table["row_in_file"].to_pylist() == list(order - np.array([0, 100, 101, 350])[numbers])
    assert kind == "npy" or table["note"].to_pylist() == [f"file {n}" for n in numbers]


@pytest.mark.slow
def test_a_million_tiny_clusters():
    """Labelling by so many centres is slow, so the labels are made up."""
    random, k = np.random.default_rng(1), 10**6
    rows, centers = random.normal(size=(2 * k, 1)), random.normal(size=(k, 1))
    np.save("rows.npy", rows)
    dkm("fit", "rows.npy", "-k", 1, *QUICK, "-o", "r.zarr")
    result, labels = (
        zarr.open_group("r.zarr", use_consolidated=False),
        random.integers(k, size=2 * k),
    )
    result["labels"][:] = labels
    result.create_array("counts", data=np.bincount(labels, minlength=k), overwrite=True)
    model, settings = replace(read_model("r.zarr"), centers=centers), Settings(memory="32MB")
    folders = [StoragePath.at(name) for name in ("g", "runs")]
    for folder in folders:
        folder.make_folder()
    grouping.write_grouped(open_source("rows.npy"), model, result, settings, 2, *folders)
    order = np.lexsort((abs(rows - centers[labels])[:, 0], labels))
    ranks = np.arange(2 * k) - np.searchsorted(labels[order], labels[order])
    found = pa.concat_tables(map(pq.read_table, files_of()))
    np.testing.assert_array_equal(found["row"], order[ranks < 2])


def test_a_sweep_and_a_prediction(rows):
    dkm("sweep", "rows.npy", "-k", "2:4", *QUICK, "-o", "r.zarr", "--grouped", "g")
    check(rows)
    np.save("new.npy", rows[:7])
    dkm("predict", "r.zarr", "new.npy", "-k", 4, "-o", "p.zarr", "--distances", "--grouped", "h")
    check(rows[:7], "p.zarr", "h")


def test_a_prediction_that_skips_every_row_gives_a_file_with_none(rows):
    dkm(*FIT, "--grouped", "g")
    np.save("new.npy", np.full((4, 3), np.nan, "f4"))
    dkm("predict", "r.zarr", "new.npy", "-o", "p.zarr", "--grouped", "h")
    assert pq.read_table("h").equals(pq.read_table("g")[:0])


def test_tiles_with_nodata(cramped):
    random, tiles = np.random.default_rng(2), []
    Path("tiles").mkdir()
    for n, shape in enumerate([(2, 20, 30), (2, 7, 11)]):
        tiles.append(random.integers(0, 9, shape, "u1"))
        grid = {"y": -10.0 * np.arange(shape[1]), "x": 300 * n + 10.0 * np.arange(shape[2])}
        tile = xr.DataArray(tiles[n], grid, ("band", "y", "x"))
        rioxarray.raster_array.RasterArray(tile).write_nodata(0).rio.to_raster(f"tiles/{n}.tif")
    cramped()
    dkm("fit", "tiles", "-k", 3, *QUICK, "-o", "r.zarr", "--grouped", "g", "--keep", 2)
    rows = np.concatenate([tile.reshape(2, -1).T for tile in tiles])
    table, order = check(rows)
    assert len(order) == rows.all(axis=1).sum() and table["2"].to_pylist() == list(rows[order, 1])


def test_it_is_added_to_a_finished_job_once(rows):
    first = summary_of(*FIT)
    assert summary_of(*FIT, "--grouped", "g") == first
    before = [path.stat().st_mtime_ns for path in files_of()]
    dkm(*FIT, "--grouped", "g")
    assert [path.stat().st_mtime_ns for path in files_of()] == before
    dkm(*FIT, "--grouped", "g", "--per-cluster", 2)
    check(rows, per_cluster=2)


def test_only_its_own_files_are_replaced(rows):
    dkm(*FIT, "--grouped", "g")
    other = (*FIT[:-1], "s.zarr", "--seed", 1, "--grouped", "g")
    assert "--overwrite" in refusal(*other)
    Path("mine").mkdir()
    for path in ("g/notes.txt", "mine/part-00000.parquet"):
        Path(path).write_text("mine")
    before = snapshot(".")
    for folder in ("g", "mine", "rows.npy", "r.zarr/g", "."):
        refusal(*FIT, "--grouped", folder, "--per-cluster", 1, "--overwrite")
    assert "--grouped" in refusal(*FIT, "--per-cluster", 1)
    assert snapshot(".") == before
    Path("g/notes.txt").unlink()
    dkm(*other, "--overwrite")
    check(rows, "s.zarr")


def test_an_input_that_changes_after_the_labels_is_refused(rows, monkeypatch):
    def changing(*arguments):
        np.save("rows.npy", rows + 1)
        grouping.write_grouped(*arguments)

    monkeypatch.setattr(grouped, "write_grouped", changing)
    assert "changed" in refusal(*FIT, "--grouped", "g")
    assert [path.name for path in files_of(".")] == ["r.zarr", "rows.npy"]


def die_after_one_file():
    write = grouping.write_file
    grouping._SMALLEST_FILE = 20_000
    grouping.write_file = lambda *args: (write(*args), os.kill(os.getpid(), signal.SIGKILL))


@pytest.mark.slow
def test_a_kill_leaves_it_absent_or_as_it_was(rows):
    def killed(*words):
        process = start([*FIT, "--grouped", "g", *words], "log", die_after_one_file)
        process.join()
        assert process.exitcode == -signal.SIGKILL

    killed()
    assert not Path("g").exists()
    dkm(*FIT, "--grouped", "g")
    killed("--per-cluster", 300)
    check(rows)
    dkm(*FIT, "--grouped", "g", "--per-cluster", 300)
    check(rows, per_cluster=300)
    assert [path.name for path in files_of(".")] == ["g", "log", "r.zarr", "rows.npy"]
