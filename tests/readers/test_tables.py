import json
import subprocess
import sys
import threading
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from reading import assert_reads, read_all

from dkm import KMeans
from dkm.errors import InputError
from dkm.jobs.identity import digest, identify
from dkm.readers import open_source
from dkm.settings import Settings
from dkm.storage.coordinates import write_coordinates
from dkm.storage.location import UnavailableError

X = np.random.default_rng(0).normal(size=(30, 4)).astype(np.float32)


@pytest.fixture(params=["pandas", "dask", "arrow", "parquet", "folder"])
def keep(request, tmp_path):
    """Turns a pandas frame into one kind of input."""

    def kept(frame):
        if request.param == "parquet":
            frame.to_parquet(tmp_path / "t.parquet", row_group_size=7)
            return tmp_path / "t.parquet"
        if request.param == "folder":
            (tmp_path / "t").mkdir(exist_ok=True)
            (tmp_path / "t/_SUCCESS").touch()
            for n in range(0, len(frame), 2):
                frame[n : n + 2].to_parquet(tmp_path / f"t/part.{n}.parquet")
            return tmp_path / "t"
        if request.param == "dask":
            return dd.from_pandas(frame, npartitions=4, sort=False)
        return pa.Table.from_pandas(frame) if request.param == "arrow" else frame

    with dask.config.set({"dataframe.convert-string": False}):
        yield kept


@pytest.fixture
def frame():
    return pd.DataFrame(
        {
            "code": [f"{n:03}" for n in range(30)],
            "a": X[:, 0],
            "count": pd.array([*range(29), None], "Int32"),
            "when": pd.date_range("2020", periods=30),
            "flag": X[:, 1] > 0,
            "mass": np.arange(30) % 4,
        }
    )


def test_numeric_columns_are_the_features(keep, frame):
    source = open_source(keep(frame), Settings(id_column="code", weights="mass"))
    assert (source.feature_names, source.description.left_out) == (
        ("a", "count", "flag"),
        ("when",),
    )
    assert_reads(source, np.c_[X[:, 0], [*range(29), np.nan], X[:, 1] > 0], frame.mass)
    assert source.description.ids[6:9].tolist() == ["006", "007", "008"]


def test_features_are_matched_by_name(keep, frame):
    data = keep(frame)
    assert_reads(open_source(data, features=("mass", "a")), frame[["mass", "a"]])
    with pytest.raises(InputError, match="no column 'b', 'masss'"):
        open_source(data, features=("b", "a", "masss"))
    with pytest.raises(InputError, match=r"'when' .* does not hold numbers"):
        open_source(data, Settings(columns=("when",)))


def test_an_index_is_an_id_and_no_feature(keep):
    frame = pd.DataFrame(X, pd.Index(np.arange(30) * 7 % 30, name="key"), list("abcd"))
    source = open_source(keep(frame))
    assert_reads(source, X)
    assert source.description.id_name == "key"
    assert source.description.ids[:].tolist() == frame.index.tolist()


def test_a_stray_word_does_not_drop_a_column(keep, frame):
    frame["price"] = ["1.5", "ask", *["2"] * 28]
    with pytest.raises(InputError, match=r"column 'price': row 1 \(from 0\) is 'ask'"):
        open_source(keep(frame))


def test_a_list_column(keep):
    frame = pd.DataFrame({"year": range(30), "vector": [*X[:-1], None]})
    expected = np.r_[X[:-1], np.full((1, 4), np.nan)]
    source = open_source(data := keep(frame))
    assert (source.dtype, source.description.left_out) == (np.float32, ("year",))
    assert_reads(source, expected)
    both = open_source(data, Settings(columns=("vector", "year")))
    assert_reads(open_source(data, features=both.feature_names), np.c_[expected, range(30)])
    frame.at[12, "vector"] = X[0, :3]
    with pytest.raises(InputError, match="'vector' has 3 values where the others have 4"):
        read_all(open_source(keep(frame)))


def test_frames_without_names_have_no_feature_names():
    source = open_source(pd.DataFrame(X), features=tuple("abcd"))
    assert source.feature_names is None
    assert_reads(source, X)


def test_a_filtered_dask_frame(frame):
    lazy = dd.from_pandas(frame, npartitions=5)
    source = open_source(lazy[lazy["count"].fillna(0) > 13][["a", "mass"]])
    assert_reads(source, frame[14:29][["a", "mass"]])


@pytest.mark.parametrize("dtype", [np.float16, np.int8, np.float64])
def test_fixed_size_lists_keep_their_type(tmp_path, dtype):
    values = (X * 20).astype(dtype)
    table = pa.table({"e": pa.FixedSizeListArray.from_arrays(values.ravel(), 4)})
    pq.write_table(table, tmp_path / "e.parquet", row_group_size=12)
    source = open_source(tmp_path / "e.parquet")
    assert (source.dtype, source.chunks) == (dtype, ((12, 12, 6),))
    assert_reads(source, values)


def test_decimals_and_types_that_differ_between_files(tmp_path):
    pq.write_table(pa.table({"a": [1], "b": [Decimal("0.3")]}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"b": [2.0], "a": [0.5]}), tmp_path / "2.parquet")
    assert_reads(open_source(tmp_path / "*.parquet"), [[1, 0.3], [0.5, 2]])
    pq.write_table(pa.table({"a": [1]}), tmp_path / "3.parquet")
    with pytest.raises(InputError, match=r"3\.parquet lacks the column 'b'"):
        open_source(tmp_path)
    (tmp_path / "3.parquet").write_bytes(b"PAR1")
    with pytest.raises(InputError, match=r"3\.parquet is not sound Parquet"):
        open_source(tmp_path)


def test_a_row_group_larger_than_the_budget(tmp_path):
    values = np.random.default_rng(0).normal(size=(40_000, 8))
    pd.DataFrame({"e": list(values), "w": values[:, 0]}).to_parquet(tmp_path / "e.parquet")
    source = open_source(tmp_path / "e.parquet", Settings(memory=2**20, weights="w"))
    assert source.chunks is None
    assert_reads(source, values, values[:, 0])


@pytest.mark.parametrize("memory", [None, 2**20])
def test_many_long_columns(tmp_path, memory):
    values = np.random.default_rng(0).integers(0, 100, (70_000, 11), np.int16)
    pd.DataFrame(values).add_prefix("c").to_parquet(tmp_path / "t.parquet")
    source = open_source(tmp_path / "t.parquet", Settings(memory=memory))
    assert source.dtype == np.int16
    assert_reads(source, values)


@pytest.fixture
def keep_or_write(keep, tmp_path):
    """Each kind of input, and a CSV file beside it."""

    def kept(frame):
        frame.to_csv(tmp_path / "t.csv", index=False)
        return keep(frame), tmp_path / "t.csv"

    return kept


@pytest.mark.parametrize("name", ["id", "patient_id", "Unnamed: 0", "__index_level_0__", "UserID"])
def test_an_id_is_a_feature_only_when_named(keep_or_write, name):
    ids = 2**60 + np.arange(30) * 7 % 30 if name == "id" else np.arange(30.0) * 7 % 30
    frame = pd.DataFrame({name: ids, "acid": range(30), "shop_id": np.arange(30) // 2})
    for data in keep_or_write(frame):
        source = open_source(data)
        assert (source.feature_names, source.description.left_out) == (("acid", "shop_id"), (name,))
        assert f"{name!r} looks like an ID" in source.notes()[0]
        assert_reads(open_source(data, Settings(columns=(name, "acid"))), frame[[name, "acid"]])
        assert_reads(open_source(data, features=tuple(frame)), frame)


@pytest.mark.parametrize("last", [3, 0.5, 1499, np.nan])
def test_an_id_is_judged_by_all_its_rows(keep_or_write, last):
    frame = pd.DataFrame({"id": [*range(1499), last], "x": np.arange(1500) % 7 / 4})
    is_id = last not in (3, 0.5)
    for data in (*keep_or_write(frame), frame[::-1]):
        source = open_source(data)
        assert source.feature_names == (("x",) if is_id else ("id", "x"))
        assert is_id or last == 0.5 or "'id' has the name of an ID" in source.notes()[0]


@pytest.mark.parametrize("name", ["rownames", "...1", "record_number", "S.No", "Row No."])
def test_other_names_of_ids(name):
    assert open_source(pd.DataFrame({name: [5, 9, 2], "x": 0.5})).feature_names == ("x",)


def test_an_id_may_begin_empty(keep_or_write):
    frame = pd.DataFrame({"id": [np.nan] * 1100 + [5, 9, 2], "x": 0.5})
    for data in keep_or_write(frame):
        assert open_source(data).feature_names == ("x",)


@pytest.mark.parametrize("repeats", [False, True])
def test_a_long_id_column_is_judged_by_a_sample_from_all_of_it(repeats):
    ids = np.arange(2**21 + 2**18)
    if repeats:
        ids[-50:] = ids[:50]
    source = open_source(pd.DataFrame({"id": ids, "x": np.float32(1)}))
    assert source.n_features == 1 + repeats


def test_ids_with_points_between_thousands(tmp_path):
    lines = (f"{n:,};1".replace(",", ".") + ",5" for n in range(1200))
    (tmp_path / "t.csv").write_text("\n".join(["id;x", *lines]))
    assert open_source(tmp_path / "t.csv").feature_names == ("x",)


def test_a_list_column_may_begin_empty(keep):
    frame = pd.DataFrame({"e": [None] * 1010 + X.tolist(), "year": 2000})
    assert_reads(open_source(keep(frame)), np.vstack([np.full((1010, 4), np.nan), X]))


def test_a_list_column_of_arrow_may_begin_empty():
    lists = pd.array([None] * 1010 + X.tolist(), pd.ArrowDtype(pa.list_(pa.float64())))
    frame = dd.from_pandas(pd.DataFrame({"e": lists, "year": 2000}), npartitions=2)
    assert_reads(open_source(frame), np.vstack([np.full((1010, 4), np.nan), X]))


def test_a_column_of_bytes_is_left_out(keep):
    frame = pd.DataFrame({"image": [b"\x89PNG"] * 30, "x": X[:, 0]})
    assert open_source(keep(frame)).description.left_out == ("image",)


def test_vectors_as_text_are_refused_far_down_a_text_file(tmp_path):
    (tmp_path / "t.csv").write_text("year,e\n" + "2000,\n" * 200_000 + '2000,"[0.1, 0.2]"\n')
    with pytest.raises(InputError, match=r"Column 'e' .* holds vectors"):
        open_source(tmp_path / "t.csv")


def test_a_pattern_may_name_parts_with_no_extension(tmp_path):
    pd.DataFrame(X).rename(columns=str).to_parquet(tmp_path / "part-0")
    assert_reads(open_source(tmp_path / "part-*"), X)
    with pytest.raises(InputError, match="No file matches"):
        open_source(tmp_path / "*.csv")
    zarr.save_array(tmp_path / "vectors.zarr", X)
    with pytest.raises(InputError, match="holds both arrays"):
        open_source(tmp_path)


def test_vectors_as_text_are_refused_below_empty_cells(keep_or_write):
    frame = pd.DataFrame({"e": [None] * 1010 + ["[0.1, 0.2]"] * 5, "year": 2000})
    for data in keep_or_write(frame):
        with pytest.raises(InputError, match=r"Column 'e' .* holds vectors"):
            open_source(data)


@pytest.mark.parametrize(
    "printed", [str, lambda v: str(v.tolist()), lambda v: str(list(v)), lambda v: str(tuple(v))]
)
def test_vectors_as_text_are_refused(keep_or_write, printed):
    for data in keep_or_write(pd.DataFrame({"e": [printed(row) for row in X], "year": 2000})):
        with pytest.raises(InputError, match=r"Column 'e' .* holds vectors"):
            open_source(data)
        assert open_source(data, Settings(columns=("year",))).n_features == 1


def test_text_with_brackets_is_no_vector(keep_or_write):
    frame = pd.DataFrame(
        {"bin": "(0, 10]", "phone": "(555) 123", "note": "[1] see 2", "x": X[:, 0]}
    )
    for data in keep_or_write(frame):
        assert open_source(data).feature_names == ("x",)


def test_the_vectors_of_spark_are_refused(keep):
    vectors = [{"type": 1, "size": None, "indices": None, "values": row.tolist()} for row in X]
    with pytest.raises(InputError, match="vector_to_array"):
        open_source(keep(pd.DataFrame({"features": vectors, "year": 2000})))


def test_lists_that_dask_made_text_are_refused():
    frame = dd.from_pandas(pd.DataFrame({"e": X.tolist(), "year": 2000}), npartitions=2)
    with pytest.raises(InputError, match="convert-string"):
        open_source(frame)


def test_categories_periods_and_a_named_range(keep):
    months = pd.period_range("2020-01", periods=30, freq="M")
    frame = pd.DataFrame({"x": X[:, 0], "zone": pd.Categorical([5, 9] * 15), "month": months})
    data = keep(frame.set_axis(pd.RangeIndex(100, 160, 2, name="sample")))
    source = open_source(data)
    assert (source.feature_names, source.description.left_out) == (("x",), ("zone", "month"))
    assert source.description.id_name == "sample"
    assert source.description.ids[:].tolist() == list(range(100, 160, 2))
    assert_reads(open_source(data, features=("zone", "x")), frame[["zone", "x"]])
    by_month = open_source(data, Settings(id_column="month"))
    assert by_month.description.ids[1:3].tolist() == ["2020-02", "2020-03"]


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


@pytest.mark.parametrize("pattern", ["", "*/*/*.parquet"])
def test_partition_keys(tmp_path, pattern):
    table = pa.table({"x": [1.5, 2, 3], "year": [2020, 2021, None], "site": ["a/b", "c", "c"]})
    root = tmp_path / "run=1"
    pq.write_to_dataset(table, root, ["year", "site"])
    expected = ds.dataset(root, partitioning="hive", partition_base_dir=str(root)).to_table()
    source = open_source(root / pattern)
    assert (source.feature_names, source.description.left_out) == (("x",), ("year", "site"))
    named = open_source(root / pattern, Settings(columns=("year", "x"), id_column="site"))
    assert_reads(named, expected.select(["year", "x"]).to_pandas())
    assert named.description.ids[:].tolist() == expected["site"].to_pylist()


def test_a_column_that_only_later_files_have(tmp_path):
    write(tmp_path / "1.parquet", a=[1])
    write(tmp_path / "2.parquet", a=[2], b=[3])
    source = open_source(tmp_path)
    assert_reads(source, [[1], [2]])
    assert source.description.left_out == ("b",) and "Only later files" in source.notes()[0]
    assert_reads(open_source(tmp_path, Settings(columns=("a", "b"))), [[1, np.nan], [2, 3]])


def test_linked_folders_and_parts_with_no_extension(tmp_path):
    write(tmp_path / "t/000000_0", a=[1])
    write(tmp_path / "t/part-1.snappy", a=[2])
    write(tmp_path / "other/1.parquet", a=[3])
    (tmp_path / "t/README").write_text("Not a part")
    assert_reads(open_source(tmp_path / "t"), [[1], [2]])
    (tmp_path / "t/z").symlink_to(tmp_path / "other")
    assert_reads(open_source(tmp_path / "t"), [[1], [2], [3]])
    assert_reads(open_source(tmp_path / "t/*/*.parquet"), [[3]])
    (tmp_path / "other/loop").symlink_to(tmp_path / "t")
    with pytest.raises(InputError, match="are the same folder"):
        open_source(tmp_path / "t")


@pytest.mark.parametrize("odd", [0, 1])
def test_an_index_or_only_nulls_in_one_part(tmp_path, odd):
    frame = pd.DataFrame({"a": [1, 2], "b": [3, 4], "e": [[5.0], [6.0]]})
    frame.to_parquet(tmp_path / f"{1 - odd}.parquet")
    frame.set_axis([9, 4]).to_parquet(tmp_path / f"{odd}.parquet", index=True)
    assert_reads(open_source(tmp_path), [[5], [6]] * 2)
    frame.assign(b=None, e=None).to_parquet(tmp_path / f"{odd}.parquet")
    assert_reads(open_source(tmp_path), np.roll([[np.nan]] * 2 + [[5], [6]], 2 * odd, 0))
    frame.drop(columns="e").to_parquet(tmp_path / f"{1 - odd}.parquet")
    frame.drop(columns="e").assign(b=None).to_parquet(tmp_path / f"{odd}.parquet")
    assert_reads(open_source(tmp_path), np.roll([[np.nan] * 2] * 2 + [[1, 3], [2, 4]], 2 * odd, 0))


@pytest.mark.parametrize("kind", [pa.null(), pa.list_(pa.float32())])
def test_a_models_list_column_may_be_null_throughout(tmp_path, kind):
    file = tmp_path / "t.parquet"
    write(file, v=pa.nulls(3, kind))
    assert_reads(open_source(file, features=("v[0]", "v[1]")), np.full((3, 2), np.nan))


def test_a_models_features_may_be_none_throughout_a_frame():
    frame = pd.DataFrame([{"a": 1.0, "b": None, "v": None}] * 2)
    source = open_source(frame, features=("a", "b", "v[0]", "v[1]"))
    assert_reads(source, [[1, np.nan, np.nan, np.nan]] * 2)


def test_a_chosen_list_column_can_be_excluded(tmp_path):
    write(tmp_path / "t.parquet", a=[[1.0, 2]], b=[[3.0, 4]])
    assert_reads(open_source(tmp_path, Settings(columns=("a", "b"), exclude=("a",))), [[3, 4]])


def test_arrays_beside_their_metadata_are_refused(tmp_path):
    write(tmp_path / "metadata/0.parquet", width=[1, 2])
    (tmp_path / "img_emb").mkdir()
    np.save(tmp_path / "img_emb/0.npy", X)
    with pytest.raises(InputError, match=r"'img_emb/0\.npy'.*'metadata/0\.parquet'"):
        open_source(tmp_path)


def test_a_delta_table_with_deletion_vectors(tmp_path):
    from deltalake import write_deltalake

    vectors = {"delta.enableDeletionVectors": "true"}
    table = pa.table({"x": [1.0, 2.0, 3.0], "year": [2020] * 3})
    write_deltalake(tmp_path, table, configuration=vectors, partition_by="year")
    # deltalake writes no such vector. This is a roaring bitmap of row 1, in Z85.
    bitmap = "^Bg9^0rr910000000000iXQKl0rr91000005c8Xg0rr91"
    vector = {"storageType": "i", "pathOrInlineDv": bitmap, "sizeInBytes": 34, "cardinality": 1}
    (log,) = tmp_path.glob("_delta_log/*.json")
    actions = [json.loads(line) for line in log.read_text().splitlines()]
    next(action["add"] for action in actions if "add" in action)["deletionVector"] = vector
    log.write_text("\n".join(map(json.dumps, actions)))
    assert_reads(open_source(tmp_path), [[1], [3]])
    with pytest.raises(InputError, match="uses deletionVectors"):
        open_source(tmp_path / "*/*.parquet")


def test_a_delta_table_with_column_mapping(tmp_path):
    from deltalake import write_deltalake

    mapping = {"delta.columnMapping.mode": "name"}
    write_deltalake(tmp_path, pa.table({"x y": [1.5, 2.0]}), configuration=mapping)
    source = open_source(tmp_path)
    assert source.feature_names == ("x y",)
    assert_reads(source, [[1.5], [2]])


def test_only_the_live_rows_of_a_delta_table(tmp_path, monkeypatch):
    from deltalake import write_deltalake

    root = tmp_path / "lake/t"
    write_deltalake(root, pa.table({"x": [1.0], "site": ["a b"]}), partition_by="site")
    write_deltalake(root, pa.table({"x": [2.0], "site": ["a b"]}), mode="overwrite")
    for path in (root, root.parent, root / "*/*.parquet", *root.glob("site=*")):
        assert_reads(open_source(path), [[2]])
    write_deltalake(root, pa.table({"x": [3.0], "site": ["c"]}), mode="append")
    next(root.glob("site=c/*")).unlink()
    with pytest.raises(InputError, match="lacks its file site=c/"):
        open_source(root)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(InputError, match=r"Delta Lake table .* install dkm\[delta\]"):
        open_source(root)


@pytest.mark.parametrize(
    ("log", "name"),
    [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/hoodie.properties", "Hudi")],
)
def test_other_tables_with_a_log_are_refused(tmp_path, log, name):
    folder = tmp_path / "data" if name == "Iceberg" else tmp_path
    write(folder / "1.parquet", x=[1])
    (tmp_path / log).parent.mkdir()
    (tmp_path / log).touch()
    for path in (tmp_path, folder, folder / "*.parquet"):
        with pytest.raises(InputError, match=name):
            open_source(path)


COLUMNS = {
    "float32": st.floats(width=32),
    "float64": st.floats(),
    "int16": st.integers(-(2**15), 2**15 - 1),
    "Int64": st.none() | st.integers(-(2**53), 2**53),
    "boolean": st.none() | st.booleans(),
    "category": st.integers(0, 2),
    "string": st.none() | st.sampled_from(["a", "b c"]),
    "period[D]": st.just("2020-01-01"),
    "timedelta64[ns]": st.integers(0, 9),
}


@given(st.data(), st.lists(st.sampled_from(list(COLUMNS)), max_size=4), st.integers(1, 6))
def test_a_frame_and_its_parquet_files_agree(tmp_path_factory, data, types, size):
    frame = pd.DataFrame({"x": np.arange(size) / 2})
    for n, dtype in enumerate(types):
        cells = data.draw(st.lists(COLUMNS[dtype], min_size=size, max_size=size))
        frame[f"c{n}"] = pd.Series(cells, dtype=dtype)
    labels = [range(3, 3 + size), list(range(size, 0, -1)), [f"r{n}" for n in range(size)]]
    frame.index = pd.Index(data.draw(st.sampled_from(labels)), name="key")
    folder, step = tmp_path_factory.mktemp("t"), data.draw(st.integers(1, size))
    for n in range(0, size, step):
        frame.iloc[n : n + step].to_parquet(folder / f"{n}.parquet", row_group_size=2)
    numbers = frame.select_dtypes(["number", "boolean"], exclude="timedelta")
    for source in (open_source(frame), open_source(folder)):
        assert source.feature_names == tuple(numbers)
        assert_reads(source, numbers.astype("Float64").to_numpy(np.float64, na_value=np.nan))
        assert source.description.ids[:].tolist() == frame.index.tolist()


@pytest.mark.parametrize("text", [False, True])
def test_ids_are_read_once_and_keep_their_digest(tmp_path, text):
    ids = np.arange(2**18 + 5)
    ids = np.array([f"{n:'>70}" for n in ids], object) if text else ids
    write(tmp_path / "t.parquet", id=ids, x=np.zeros(len(ids)))
    source = open_source(tmp_path / "t.parquet", Settings(id_column="id"))
    expected = digest(np.array([digest(np.array(["row", "id"])), "None", "None", "None"]))
    for piece in (ids[: 2**18], ids[2**18 :]):
        expected = digest(np.array(expected), piece)
    assert identify("fit", {}, source)["coordinates"] == expected
    (tmp_path / "t.parquet").unlink()
    write_coordinates(group := zarr.create_group({}), source.description)
    assert group["id"][:].tolist() == ids.tolist()


# A child inherits the peak of its parent, so a small parent runs the command and reports it.
PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"
)


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss has other units")
@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
@pytest.mark.slow
def test_long_ids_stay_within_the_budget(tmp_path, name):
    values = np.random.default_rng(0).normal(size=300_000)
    table = pa.table({"id": [f"{n:x>1000}" for n in range(len(values))], "x": values})
    write_table = pyarrow.csv.write_csv if name == "t.csv" else pq.write_table
    write_table(table, tmp_path / name)
    write_table(table[:100], tmp_path / f"small-{name}")
    fit = [sys.executable, "-m", "dkm", "fit", "-k", "2", "--id-column", "id", "--memory", "64MB"]
    subprocess.run([*fit, f"small-{name}", "-o", "compiles.zarr"], cwd=tmp_path, check=True)
    command = [sys.executable, "-c", PEAK, *fit, name, "-o", "r.zarr", "--table", "r.parquet"]
    peak = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stdout.split()[-1]
    assert pq.read_table(tmp_path / "r.parquet")["id"].equals(table["id"])
    assert int(peak) < 464e6
    (tmp_path / name).unlink()


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
@pytest.mark.parametrize(("status", "kind"), [(503, UnavailableError), (404, InputError)])
def test_a_server_that_is_down_is_not_bad_input(name, status, kind):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with pytest.raises(kind):
                open_source(f"http://127.0.0.1:{server.server_port}/{name}")
        finally:
            server.shutdown()


@pytest.mark.parametrize("memory", [None, 2**10])
def test_a_row_is_located_in_its_part(tmp_path, memory):
    frame = pd.DataFrame(X, columns=list("abcd")).assign(name=[f"n{n}" for n in range(30)])
    for n, (start, stop) in enumerate([(0, 10), (10, 10), (10, 29), (29, 30)]):
        frame[start:stop].to_parquet(tmp_path / f"part.{n}.parquet", row_group_size=14)
    settings = Settings(id_column="name", memory=memory)
    source = open_source(tmp_path, settings)
    for row, part, inside in [(0, 0, 0), (9, 0, 9), (10, 2, 0), (28, 2, 18), (29, 3, 0)]:
        place = f"row {inside} of {tmp_path}/part.{part}.parquet"
        assert source.locate(row) == f" It is {place}. Its ID is n{row}."
    alone = tmp_path / "part.2.parquet"
    assert open_source(alone, settings).locate(1) == f" It is in {alone}. Its ID is n11."
    assert open_source(X).locate(1) == ""


def test_the_error_for_infinity_names_the_part(tmp_path):
    pd.DataFrame({"x": [1.0, 2, 3]}).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame({"x": [4.0, np.inf]}).to_parquet(tmp_path / "b.parquet")
    with pytest.raises(InputError, match=r"Row 4 .* It is row 1 of .*/b\.parquet\."):
        KMeans(2).fit(tmp_path)
