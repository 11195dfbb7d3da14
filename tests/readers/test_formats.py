"""Arrow files, Hugging Face folders, JSON Lines, HDF5, lazy frames and series."""

import gzip
import json
from itertools import pairwise

import dask
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.feather
import pytest
from reading import assert_reads

from dkm import KMeans
from dkm.errors import InputError
from dkm.readers import arrow_files, json_lines, open_source
from dkm.settings import Settings

X = np.random.default_rng(0).normal(size=(300, 4)).astype(np.float32)
IDS = [f"doc {n}" for n in range(len(X))]
WEIGHTS = np.arange(1, len(X) + 1)
VECTORS = pa.FixedSizeListArray.from_arrays(X.ravel(), 4)
TABLE = pa.table({"id": IDS, "w": WEIGHTS, "embedding": VECTORS})
NAMED = Settings(id_column="id", weights="w")


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(arrow_files, "_GROUP_BYTES", 700)
    monkeypatch.setattr(arrow_files, "_MAPPED_BATCHES", 3)
    monkeypatch.setattr(json_lines, "_BLOCK_BYTES", 1000)


def assert_table(source):
    assert_reads(source, X, WEIGHTS)
    assert list(source.description.ids[:]) == IDS


def write_arrow(path, batches, new=pa.ipc.new_stream, compression=None):
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with new(str(path), batches[0].schema, options=options) as writer:
        for batch in batches:
            writer.write(batch)
    return path


def write_lines(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("size", [7, 110, 300])
def test_arrow_files_and_streams(tmp_path, new, compression, size):
    batches = TABLE.to_batches(size)
    batches.insert(1, batches[0][:0])
    source = open_source(write_arrow(tmp_path / "a.arrow", batches, new, compression), NAMED)
    assert source.dtype == np.float32
    assert_table(source)


def test_one_large_batch_is_read_in_parts(tmp_path):
    source = open_source(write_arrow(tmp_path / "a.arrow", [TABLE]))
    assert max(source.chunks[0]) < 50


def test_a_stream_whose_dictionary_changes(tmp_path):
    batches = [b.set_column(0, "id", b["id"].dictionary_encode()) for b in TABLE.to_batches(7)]
    assert_table(open_source(write_arrow(tmp_path / "a.arrows", batches), NAMED))
    # One dictionary for many batches, then another.
    halves = [TABLE[:150], TABLE[150:]]
    halves = [half.set_column(0, "id", half["id"].dictionary_encode()) for half in halves]
    batches = [batch for half in halves for batch in half.to_batches(7)]
    source = open_source(write_arrow(tmp_path / "b.arrows", batches), NAMED, keep=["id"])
    assert_table(source)
    kept = pa.chunked_array(source.kept["id"].batches((slice(250, 300),)))
    assert kept.to_pylist() == IDS[250:]


def test_feather_from_pandas_and_polars(tmp_path):
    frame = pd.DataFrame(X, pd.Index(IDS, name="doc"), list("abcd"))
    frame["n"] = pd.array([*range(299), None], "Int16")
    frame.to_feather(tmp_path / "a.feather", chunksize=40)
    source = open_source(tmp_path / "a.feather")
    assert_reads(source, frame.to_numpy(float, na_value=np.nan))
    assert list(source.description.ids[:]) == IDS
    pl.from_arrow(TABLE).write_ipc(tmp_path / "a.ipc")
    assert_table(open_source(tmp_path / "a.ipc", NAMED))
    pl.DataFrame({"x": [0.5, 1.0], "y": ["1.5", "2.5"]}).write_ipc(tmp_path / "b.ipc")
    with pytest.raises(InputError, match="numbers stored as text"):
        open_source(tmp_path / "b.ipc")


@pytest.mark.parametrize("gap", [None, [], [1, None]])
def test_gaps_in_lists_of_integers(tmp_path, gap):
    path = write_arrow(tmp_path / "a.arrow", [pa.table({"v": [[1, 2], gap]})])
    assert_reads(open_source(path), [[1, 2], [np.nan, np.nan]])


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_an_arrow_file_that_is_cut_short(tmp_path, new):
    path = write_arrow(tmp_path / "a.arrow", TABLE.to_batches(100), new)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(InputError, match=r"a\.arrow is not a sound Arrow file"):
        open_source(path)


def test_hugging_face_folders(tmp_path):
    """As `save_to_disk` lays them out, with a cache that `map` has left."""
    (folder := tmp_path / "train").mkdir()
    names = ["data-00000-of-00002.arrow", "data-00001-of-00002.arrow"]
    for name, part in zip([*names, "cache-1.arrow"], [TABLE[:99], TABLE[99:], TABLE], strict=True):
        write_arrow(folder / name, [part])
    (folder / "state.json").write_text(
        json.dumps({"_data_files": [{"filename": n} for n in names]})
    )
    (folder / "dataset_info.json").write_text("{}")
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train"]}')
    assert_table(open_source(folder, NAMED))
    assert_table(open_source(tmp_path, NAMED))
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    with pytest.raises(InputError, match=r"DatasetDict. Add one of its splits .*'train', 'test'"):
        open_source(tmp_path)


def test_datasets_itself(tmp_path):
    datasets = pytest.importorskip("datasets", reason="needs datasets, which holds fsspec back")
    data = datasets.Dataset(TABLE)
    datasets.DatasetDict(train=data, test=data).save_to_disk(tmp_path / "d", max_shard_size=3000)
    assert_table(open_source(tmp_path / "d/test", NAMED))
    saved = datasets.load_from_disk(tmp_path / "d")
    assert_reads(open_source(saved["train"].select(range(299, -1, -1))), X[::-1])
    with pytest.raises(InputError, match="Pass one split"):
        open_source(saved)
    classes = datasets.Dataset.from_dict({"x": [0.5, 2], "label": ["a", "b"]})
    classes.class_encode_column("label").save_to_disk(tmp_path / "c")
    assert open_source(tmp_path / "c").feature_names == ("x",)


@pytest.mark.parametrize("memory", [None, 2**16])
@pytest.mark.parametrize("suffix", ["jsonl", "json", "ndjson.gz", "jsonl.zst"])
def test_json_lines(tmp_path, suffix, memory):
    text = "\ufeff" + "\r\n\r\n".join(map(json.dumps, TABLE.to_pylist()))
    with pa.output_stream(path := tmp_path / f"a.{suffix}") as file:
        file.write(text.encode())
    assert_table(open_source(path, Settings(id_column="id", weights="w", memory=memory)))


def test_json_lines_whose_keys_and_types_change(tmp_path):
    records = [{"day": "2024-01-01", "a": n % 9} for n in range(200)]
    records += [{"b": n + 0.5, "a": 0.25, "day": "2024-01-02"} for n in range(200)] + [{"b": 1}]
    source = open_source(write_lines(tmp_path / "a.jsonl", records), Settings(id_column="day"))
    assert_reads(source, [[record.get(key, np.nan) for key in "ab"] for record in records])
    assert list(source.description.ids[:]) == [record.get("day", "") for record in records]


def test_a_key_of_mixed_types_and_nan(tmp_path):
    records = [{"id": 1, "meta": {"k": 1}, "v": [1, np.nan]}, {"id": "b", "meta": 2, "v": [1, 0.1]}]
    for count in (1, 2):
        path = write_lines(tmp_path / "a.jsonl", records[:count])
        source = open_source(path, Settings(id_column="id"))
        assert_reads(source, [record["v"] for record in records[:count]])
    assert list(source.description.ids[:]) == ["1", "b"]


def test_lines_that_are_bare_lists(tmp_path):
    assert_reads(open_source(write_lines(tmp_path / "a.jsonl", X.tolist())), X)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a": 1}\n' * 500 + b'\n{"a": 1\n{"a": 2}\n', r"line 502 of .*a\.json as JSON Lines"),
        (b'{"a": 1, "b": 2}\n' * 9 + b'{"a": "x", "b": 1}\n', "numbers stored as text .* row 9"),
        (b'{"a": 1}\n' * 500 + b'{"a": "x"}\n', r"'a' is string in .*from line"),
        (b'{"a": [1, 2]}\n' * 500 + b'{"a": [1]}', "row 500 .* has 1 values"),
        (b'[{"a": 1}, {"a": 2}]', "one JSON document, not JSON Lines"),
        (b"[[1, 2], [3, 4]]", "one JSON document, not JSON Lines"),
        ('{"a": 1}'.encode("utf-16"), "not UTF-8"),
        (b"\n", "has no rows"),
    ],
)
def test_bad_json_lines(tmp_path, content, message):
    (path := tmp_path / "a.json").write_bytes(content)
    with pytest.raises(InputError, match=message):
        open_source(path).read((slice(0, 501),))


def test_json_lines_that_are_cut_short(tmp_path):
    (path := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"a": 1}\n' * 99)[:-9])
    with pytest.raises(InputError, match="is damaged"):
        open_source(path)


def test_a_dataset_inside_hdf5(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("train/x", data=X, chunks=(32, 2), compression="gzip")
        file["train/id"], file["w"] = IDS, WEIGHTS
    for inside in ("", "/train", "/train/x"):
        assert_table(open_source(f"{path}{inside}", NAMED))
    assert_reads(open_source(path, Settings(columns=("3", "0"))), X[:, [3, 0]])
    with h5py.File(path, "a") as file:
        file["test"] = np.array([[1, 2], [-9, 4]])
        file["test"].attrs["_FillValue"] = -9
        file["a"], file["b"] = X[:, 0], X[:, 1]
    assert_reads(open_source(f"{path}/test"), [[1, 2], [np.nan, np.nan]])
    assert_reads(open_source(path, Settings(columns=("b", "a"))), X[:, [1, 0]])
    with pytest.raises(InputError, match=r"Add one of its datasets .*train/x \(300, 4\)"):
        open_source(path)
    with pytest.raises(InputError, match=r"does not exist. The file has .*'train/x'"):
        open_source(f"{path}/x")


def write_hdf5(path, part):
    with h5py.File(path, "w") as file:
        file["x"] = part["embedding"].combine_chunks().flatten().to_numpy().reshape(-1, 4)
        file["id"], file["w"] = np.array(part["id"].to_pylist(), "S9"), part["w"].to_numpy()


def write_saved(folder, part):
    folder.mkdir()
    write_arrow(folder / "data.arrow", [part])
    (folder / "state.json").write_text('{"_data_files": [{"filename": "data.arrow"}]}')


@pytest.mark.parametrize(
    ("suffix", "write", "patterns"),
    [
        (".arrow", lambda path, part: write_arrow(path, [part]), ["", "*.arrow"]),
        (".jsonl", lambda path, part: write_lines(path, part.to_pylist()), ["", "*.jsonl"]),
        (".h5", write_hdf5, ["", "*.h5", "*.h5/x"]),
        ("", write_saved, ["", "part*"]),
    ],
)
def test_many_files(tmp_path, suffix, write, patterns):
    for n, (start, stop) in enumerate(pairwise([0, 0, 1, 120, 120, 300])):
        write(tmp_path / f"part{4 * n}{suffix}", TABLE[start:stop])
    for pattern in patterns:
        source = open_source(tmp_path / pattern, NAMED, keep=("w",))
        assert_table(source)
        kept = pa.chunked_array(source.kept["w"].batches((slice(100, 200),)))
        assert kept.to_pylist() == WEIGHTS[100:200].tolist()


def test_a_link_to_another_hdf5_file(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file, h5py.File(tmp_path / "b.h5", "w") as other:
        file["x"], file["link"], other["x"] = -X, h5py.ExternalLink("b.h5", "x"), X
    assert_reads(open_source(tmp_path / "a.h5/link"), X)


@pytest.mark.parametrize(
    "hold",
    [
        lambda: pl.from_arrow(TABLE).lazy().filter(pl.col("w") > 0),
        lambda: pyarrow.dataset.dataset(TABLE.to_batches(70)),
        lambda: TABLE.to_reader(7),
        lambda: TABLE.to_batches()[0],
    ],
)
def test_tables_that_come_in_batches(hold):
    assert_table(open_source(hold(), NAMED))


@pytest.mark.parametrize(
    "hold",
    [
        lambda: pd.Series(list(X)),
        lambda: pd.Series(X.tolist(), name="embedding"),
        lambda: pd.Series(VECTORS, dtype=pd.ArrowDtype(VECTORS.type)),
        lambda: pl.Series(X),
        lambda: pl.Series("embedding", X.tolist()),
        lambda: VECTORS,
        lambda: pa.chunked_array([VECTORS[:9], VECTORS[9:]]),
        lambda: pa.FixedShapeTensorArray.from_numpy_ndarray(X),
        lambda: dd.from_pandas(pd.Series(list(X)), 3),
    ],
)
def test_a_series_of_vectors(hold):
    with dask.config.set({"dataframe.convert-string": False}):
        assert_reads(open_source(hold()), X)


@pytest.mark.slow
def test_the_bits_are_those_of_an_array(tmp_path):
    expected = KMeans(5, random_state=0).fit(X)
    for data in (
        write_arrow(tmp_path / "a.arrow", TABLE.to_batches(7)),
        write_lines(tmp_path / "a.jsonl", TABLE.to_pylist()),
        pl.from_arrow(TABLE).lazy(),
        pl.Series(X),
        pd.Series(list(X)),
        VECTORS,
    ):
        model = KMeans(5, random_state=0).fit(data)
        assert model.cluster_centers_.tobytes() == expected.cluster_centers_.tobytes()
        assert model.inertia_ == expected.inertia_
        assert np.array_equal(model.predict(X), expected.labels_)
        assert np.array_equal(np.asarray(expected.predict(data)), expected.labels_)
