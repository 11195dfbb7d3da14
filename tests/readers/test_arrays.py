import itertools
import pickle

import dask.array as da
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading import assert_reads, read_all

from dkm.errors import InputError
from dkm.readers import open_source
from dkm.settings import Settings

X = np.random.default_rng(0).normal(size=(60, 5))


def test_contiguous_rows_are_views():
    assert np.shares_memory(open_source(X).read((slice(10, 20),)).rows, X[10:20])


@pytest.mark.parametrize(
    "array",
    [
        X.tolist(),
        np.asfortranarray(X),
        np.asfortranarray(np.tile(X, 4)),
        X[::-2, ::2],
        X.astype(">f4"),
        X.astype(np.float16),
        X.astype(np.longdouble),
        X.astype(object),
        X > 0,
        (X * 20).astype(np.int8),
    ],
)
def test_any_layout_and_type(array):
    source = open_source(array)
    assert source.in_memory
    assert_reads(source, array)


def test_masked_values_are_nodata():
    masked = np.ma.masked_greater(X, 1.5)
    for array in (masked, da.ma.masked_greater(da.from_array(X, chunks=(7, 2)), 1.5)):
        source = open_source(array)
        assert source.declares_nodata
        assert_reads(source, masked.filled(np.nan))


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (X[0], "Reshape your data"),
        (X + 1j, "Complex data not supported"),
        (X[:0], r"0 row\(s\)"),
        (X[:, :0], r"0 feature\(s\) \(shape=\(60, 0\)\) while a minimum of 1 is required."),
        ([["a", "b"]], "holds text"),
        ([[1, 2], [3]], "not an array of numbers"),
        ([[1, {}]], "argument must be .* string.* number"),
        (np.zeros((2, 3, 4)), r"--feature-dim to one of: 0 \(length 2\), 1 \(length 3\), 2 "),
    ],
)
def test_refusals(array, message):
    with pytest.raises(InputError, match=message):
        open_source(array)


def test_a_worker_is_sent_only_its_rows():
    large = np.zeros((100_000, 8))
    for array in (large, da.from_array(large, chunks=(100, 8)) + 1):
        source = open_source(array, weights=np.ones(len(large)))
        assert len(pickle.dumps(source.restrict((slice(500, 600),)))) < 15_000


def test_columns_by_position():
    source = open_source(X, Settings(columns=("3", "0")))
    assert source.description.left_out == ("1", "2", "4")
    assert_reads(source, X[:, [3, 0]])
    assert_reads(open_source(X, features=source.feature_names), X[:, [3, 0]])
    assert_reads(open_source(X[:, :2], features=source.feature_names), X[:, :2])


def test_weights(tmp_path):
    weights = np.arange(60)
    np.save(tmp_path / "w.npy", weights)
    assert_reads(open_source(X, weights=weights.tolist()), X, weights)
    assert_reads(open_source(X, weights=da.from_array(weights, 7)), X, weights)
    assert_reads(open_source(X, weights=2), X, np.full(60, 2))
    assert_reads(open_source(X, Settings(weights=str(tmp_path / "w.npy"))), X, weights)
    with pytest.raises(InputError, match=r"shape \(59,\)"):
        open_source(X, weights=weights[1:])
    with pytest.raises(InputError, match="'mass' are neither"):
        open_source(X, Settings(weights="mass"))


def test_a_feature_that_counts_up_is_flagged():
    assert open_source(X).notes() == []
    (note,) = open_source(np.c_[X, np.arange(60) + 100]).notes()
    assert "Feature 5 is unique and counts up" in note


@given(st.sampled_from("CF"), st.integers(0, 2), st.sampled_from(["<f4", ">i2", "u1"]))
def test_npy_files(tmp_path, order, axis, dtype):
    cube = np.arange(4 * 5 * 6).reshape(4, 5, 6).astype(dtype, order=order)
    np.save(tmp_path / "x.npy", cube)
    source = open_source(tmp_path / "x.npy", Settings(feature_dim=axis))
    assert not source.in_memory
    assert_reads(source, np.moveaxis(cube, axis, -1))


def test_damaged_npy_files(tmp_path):
    path = tmp_path / "x.npy"
    with pytest.raises(InputError, match="does not exist"):
        open_source(path)
    np.save(path, X)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="cut short"):
        open_source(path)
    path.write_text("1,2,3\n4,5,6\n")
    with pytest.raises(InputError, match=r"not a \.npy file"):
        open_source(path)
    np.save(path, X.astype(object))
    with pytest.raises(InputError, match="pickled"):
        open_source(path)


@pytest.mark.parametrize("view", [np.s_[:], np.s_[5::3, 1:], np.s_[::-1, ::-2]])
def test_views_of_a_memory_map_are_read_from_its_file(tmp_path, view):
    large = np.random.default_rng(0).normal(size=(200_000, 5))
    np.save(tmp_path / "x.npy", large)
    source = open_source(np.load(tmp_path / "x.npy", mmap_mode="r")[view], Settings(memory=2**24))
    assert not source.in_memory
    assert_reads(source, large[view])
    assert not any(m.rss > 2**20 for m in psutil.Process().memory_maps() if str(tmp_path) in m.path)


@pytest.mark.parametrize("chunks", [((30, 0, 30), 5), (1, 5), (7, 2), ((0, 60, 0), (0, 5)), -1])
def test_dask_chunkings(chunks):
    source = open_source(da.from_array(X, chunks=chunks))
    assert all(source.chunks[0])
    assert_reads(source, X)


def test_unknown_chunk_sizes():
    array = da.from_array(X, chunks=(7, 5))
    kept = array[array[:, 0] > 0.5]
    assert_reads(open_source(kept), X[X[:, 0] > 0.5])
    assert np.isnan(kept.shape[0])


@pytest.mark.parametrize(("chunks", "most"), [((2, 5), 60), ((30, 5), 4), ((3, 2), 120)])
def test_a_reduction_in_the_graph_is_computed_once(chunks, most):
    calls = []
    array = da.from_array(X, chunks=chunks).map_blocks(lambda b: calls.append(1) or b, meta=X[:0])
    centred = array - array.mean(axis=0)
    source = open_source(centred)
    edges = np.cumsum([0, *source.chunks[0]]).tolist()
    rows = [source.read((slice(a, b),)).rows for a, b in itertools.pairwise(edges)]
    assert len(calls) == most
    np.testing.assert_array_equal(np.concatenate(rows), centred.compute())


def test_a_dask_array_that_misstates_its_blocks():
    array = da.from_array(np.ones((8, 2), int), chunks=4)
    for wrong in (array.map_blocks(lambda b: b / 2, dtype=int), array.map_blocks(lambda b: b[1:])):
        with pytest.raises(InputError, match="declares int64 of shape"):
            read_all(open_source(wrong))


def test_arrays_persisted_on_a_cluster(client):
    array = da.from_array(X, chunks=(20, 5)).persist()
    assert len(open_source(array).restrict((slice(20, 40),)).dependencies()) == 1
    for derived in (array, array - array.max(axis=0), array[5:]):
        assert_reads(open_source(derived), derived.compute())
