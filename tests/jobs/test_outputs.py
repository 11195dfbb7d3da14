"""dkm removes or replaces only what it wrote, and never an input."""

import os
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import zarr
from command_line import dkm, refusal, start
from stores import snapshot, store
from synthetic import three_groups

from dkm.readers import open_source
from dkm.settings import RunOptions, Settings
from dkm.storage import label_table, row_columns
from dkm.storage.extras import Finished
from dkm.storage.paths import StoragePath

FIT = ("fit", "data.zarr", "-k", 3, "-o")
SWEEP = ("sweep", "data.zarr", "-o", "s.zarr", "--overwrite", "-k")


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store("data.zarr", three_groups())


def refused(*words):
    before = snapshot(".")
    message = refusal(*words)
    assert snapshot(".") == before
    return message


def write(path, text="mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_what_a_user_adds_to_a_sweep_is_kept_at_any_depth():
    dkm(*SWEEP, "2:3")
    for name in ("k3/notes.txt", "k3/details/notes.txt", "k2/labels/c/0.bak", "k2/distances"):
        write(f"s.zarr/{name}")
        assert name in refused(*SWEEP, "2:4")
        if "distances" in name:
            assert "in the way" in refused(*SWEEP, "2:3", "--distances")
        Path("s.zarr", name).unlink()
    Path("s.zarr/k3/link").symlink_to("../../data.zarr")
    assert "k3/link" in refused(*SWEEP, "2:4")
    Path("s.zarr/k3/link").unlink()
    dkm(*SWEEP, "2:3", "--distances")
    write(f"s.zarr/k3/labels/c/0.{'a' * 32}.partial")  # from a worker that was killed
    dkm(*SWEEP, "2:4")
    zarr.create_array("s.zarr/k3/mine", data=np.ones(3))
    zarr.consolidate_metadata("s.zarr")
    assert "k3/mine" in refused(*SWEEP, "2:3")


def test_files_named_like_drafts_are_kept():
    mine = ("t.csv.partial", "r.html.partial/notes.txt", "out.zarr.partial/.mine.partial")
    for name in mine:
        write(name)
    write(left := f".t.csv.dkm-{'0' * 32}.partial")
    dkm(*FIT, "out.zarr", "--table", "t.csv", "--report", "r.html")
    assert all(Path(name).read_text() == "mine" for name in mine) and not Path(left).exists()


def die_while_zarr_writes_the_root():
    replace = Path.replace

    def dying(self, target):
        if str(target).endswith("out.zarr/zarr.json"):
            os.kill(os.getpid(), signal.SIGKILL)
        return replace(self, target)

    Path.replace = dying


def test_a_rerun_removes_what_a_kill_left_while_distances_were_added(tmp_path):
    words = ("fit", tmp_path / "data.zarr", "-k", 3, "-o", tmp_path / "out.zarr")
    dkm(*words)
    process = start((*words, "--distances"), os.devnull, die_while_zarr_writes_the_root)
    process.join()
    assert process.exitcode == -signal.SIGKILL and any(tmp_path.glob("out.zarr/*.partial"))
    dkm(*words, "--distances")
    assert not any(tmp_path.rglob("*.partial")) and "distances" in zarr.open_group("out.zarr")


@pytest.mark.parametrize(
    ("given", "table"),
    [
        ("p/*.parquet", "p/labels.parquet"),
        ("p/*.parquet", "p/0.parquet"),
        ("p/*.parquet", "alias/labels.parquet"),
        ("p/*.parquet", "far/1.parquet"),
        ("alias/*.parquet", "p/labels.parquet"),
        ("p/**/*.parquet", "p/new/labels.parquet"),
        ("p/*/*.parquet", "more/labels.parquet"),
        ("p", "far/1.parquet"),
        ("p", "more/labels.parquet"),
    ],
)
def test_a_table_never_joins_or_replaces_the_input(given, table):
    for name in ("p/0", "far/1", "more/2", "p/part/3"):
        Path(name).parent.mkdir()
        pd.DataFrame(three_groups(30), columns=list("abc")).to_parquet(f"{name}.parquet")
    for link, to in {"alias": "p", "p/1.parquet": "../far/1.parquet", "p/sub": "../more"}.items():
        Path(link).symlink_to(to)
    fit = ("fit", given, "-k", 3, "-o", "out.zarr", "--overwrite", "--table")
    assert "would change" in refused(*fit, table)
    dkm(*fit, "far/labels.parquet", "--dry-run")


def test_a_start_weights_or_a_config_file_is_never_replaced():
    dkm(*FIT, "out.zarr", "--distances")
    again = (*FIT, "out.zarr", "--overwrite")
    assert "would change" in refused(*again, "--init", "out.zarr")
    assert "would change" in refused(*again, "--weights", "out.zarr/distances")
    write("job.toml", "seed = 1")
    assert "never replaced" in refused(*again, "--config", "job.toml", "--report", "job.toml")
    write("out.zarr/details/job.toml", "seed = 1")
    assert "job.toml" in refused(*again, "--config", "out.zarr/details/job.toml")


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_a_users_table_with_the_same_columns_is_kept(name):
    dkm(*FIT, "out.zarr", "--table", name)
    kind = Path(name).suffix[1:]
    frame = getattr(pd, f"read_{kind}")(name)
    getattr(frame.assign(label=frame["label"] + 1), f"to_{kind}")(name, index=False)
    assert "never replaced" in refused(*FIT, "out.zarr", "--table", name, "--overwrite")


def unmark(name):
    """As version 0.1.0 left a table, and as an object store holds one."""
    content = Path(name).read_bytes()
    Path(name).unlink()
    Path(name).write_bytes(content)


@pytest.mark.parametrize("marked", [True, False])
@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_other_labels_in_the_very_form_of_a_table_are_kept(name, marked):
    dkm(*FIT, "out.zarr", "--table", name)
    if not marked:
        unmark(name)
    mine = pa.table({"row": np.arange(600), "label": np.ones(600, np.int32)})
    header = Path(name).read_bytes()[:14]
    (pyarrow.csv.write_csv if name == "t.csv" else pq.write_table)(mine, name)
    assert name != "t.csv" or Path(name).read_bytes()[:14] == header
    for output, seed in (("out.zarr", 0), ("out.zarr", 1), ("new.zarr", 0)):
        words = (*FIT, output, "--seed", seed, "--table", name, "--overwrite")
        assert "never replaced" in refused(*words)


@pytest.mark.parametrize("distances", [(), ("--distances",)])
@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_an_unmarked_table_is_known_by_its_result(name, distances, monkeypatch):
    dkm(*FIT, "out.zarr", "--table", name, *distances)
    unmark(name)
    before = snapshot(".")
    assert "already holds" in dkm(*FIT, "out.zarr", "--table", name)[1]
    assert snapshot(".") == before
    other = ("fit", "data.zarr", "-k", 2, "--table", name, "--overwrite", "-o")
    assert "never replaced" in refused(*other, "new.zarr")
    with monkeypatch.context() as patch:  # a failure between the new result and its table
        patch.setattr(label_table.LabelTable, "write", lambda *_: 1 / 0)
        dkm(*other, "out.zarr", status=1)
    dkm(*other, "out.zarr")
    assert set(getattr(pd, f"read_{name[2:]}")(name)["label"]) == {0, 1}


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_a_marked_table_is_replaced_without_its_result(name):
    dkm(*FIT, "out.zarr", "--table", name)
    if "receipts" in zarr.open_group("out.zarr").attrs:
        pytest.skip("files here have no extended attributes")
    dkm("fit", "data.zarr", "-k", 2, "--table", name, "--overwrite", "-o", "new.zarr")
    assert set(getattr(pd, f"read_{name[2:]}")(name)["label"]) == {0, 1}


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("c.csv", "--table labels.csv"),
        ("c.parquet", "--table labels.parquet"),
        ("c.html", "--report"),
        ("c.TIF", "--labels labels.tif"),
        ("c.npy", "--labels labels.npy"),
        ("c.nc", "--labels labels.nc"),
    ],
)
def test_a_name_that_promises_another_format_is_refused(name, advice):
    assert advice in refused(*FIT, name)
    assert "Zarr folder" in refused("convert", "data.zarr", "-o", name)
    assert "is HTML" in refused(*FIT, "out.zarr", "--report", "r.pdf")


def test_a_result_that_has_such_a_name_still_counts_as_done():
    dkm(*FIT, "out.zarr")
    Path("out.zarr").rename("c.csv")
    assert "already holds" in dkm(*FIT, "c.csv")[1]


def test_a_table_below_a_file_is_refused_before_the_fit():
    write("file")
    assert "not a folder" in refused(*FIT, "out.zarr", "--table", "file/t.csv")


def labels_with_ids(ids, chunk):
    group = zarr.create_group({})
    group.create_array("id", shape=len(ids), dtype=str, chunks=(chunk,))[:] = ids
    group.create_array("labels", data=np.arange(len(ids), dtype=np.int32))
    group.attrs["row_keys"] = {"columns": [["id", "id"]]}
    group.attrs["job"] = {"ids": "".join(ids)}
    return group


def write_table(name, group, memory=None):
    source = open_source(np.zeros((1, 1)))
    job = Finished(StoragePath.at("result.zarr"), group, None, source, Settings(), RunOptions())
    label_table.LabelTable(name, memory).write(job)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_table_is_cut_by_bytes_whatever_the_chunks_and_the_budget(monkeypatch, suffix):
    ids = np.array([f"{n}".ljust(n * 7 % 300, "é") for n in range(500)], object)
    group = labels_with_ids(ids, 500)
    write_table(f"whole{suffix}", group)
    monkeypatch.setattr(row_columns, "BATCH_BYTES", 10_000)
    for name, chunk, memory in (("a", 500, None), ("b", 33, 1_000)):
        write_table(name + suffix, labels_with_ids(ids, chunk), memory)
    assert Path(f"a{suffix}").read_bytes() == Path(f"b{suffix}").read_bytes()
    found = getattr(pd, f"read_{suffix[1:]}")(f"a{suffix}")
    assert found["id"].tolist() == ids.tolist() and found["label"].tolist() == list(range(500))
    if suffix == ".parquet":
        assert pq.ParquetFile("a.parquet").num_row_groups > 10
    before = snapshot(".")  # the same rows in other batches count as done
    write_table(f"whole{suffix}", group)
    assert snapshot(".") == before
    for others in (ids[:-1], ids[::-1]):
        with pytest.raises(ValueError, match="other labels"):
            write_table(f"b{suffix}", labels_with_ids(others, 50))
