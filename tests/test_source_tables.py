from decimal import Decimal

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import assert_reads, read_all

from dkm.errors import InputError
from dkm.settings import Settings
from dkm.storage.sources import open_source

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
