"""Lazy labels and distances are cut as the caller's own Dask collection is."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from oracle import nearest
from sklearn.base import clone
from synthetic import three_groups

from dkm import InputError, KMeans, load_model, sweep

ROWS = three_groups()
FRAME = pd.DataFrame(ROWS, columns=["a", "b", "c"])


def fit(data, **parameters):
    return KMeans(3, random_state=0, **parameters).fit(data)


@pytest.mark.parametrize("block_rows", [7, 250, 600])
@pytest.mark.parametrize("sizes", [(600,), (100,) * 6, (0, 5, 0, 0, 395, 200, 0)])
def test_an_arrays_chunks(sizes, block_rows, tmp_path):
    data = da.from_array(ROWS, chunks=(sizes, 2))
    with dask.config.set({"dkm.block-rows": block_rows}):
        model = fit(data)
        found = model.labels_, model.predict(data), sweep(data, [2, 3]).model(3).labels_
        distances = model.transform(data)
    assert {labels.chunks for labels in found} == {(sizes,)}
    expected = nearest(ROWS, model.cluster_centers_)
    blocks = dask.compute(*model.labels_.to_delayed())
    assert tuple(map(len, blocks)) == sizes
    np.testing.assert_array_equal(np.concatenate(blocks), expected)
    assert distances.chunks == (tuple(filter(None, sizes)), (3,))
    np.testing.assert_array_equal(distances.argmin(axis=1), expected)
    model.save(tmp_path / "model.zarr")
    np.testing.assert_array_equal(load_model(tmp_path / "model.zarr").labels_, expected)


def filtered(folder):
    """With empty partitions, and no known divisions."""
    frame = dd.from_pandas(FRAME, npartitions=6).clear_divisions()
    return frame[(frame.index.to_series() // 100) % 3 != 0]


def from_parquet(folder):
    dd.from_pandas(FRAME.assign(d=1.0, e=2.0, f=3.0), npartitions=7).to_parquet(folder)
    return dd.read_parquet(folder)


@pytest.mark.parametrize(
    ("make", "as_values"), [(filtered, False), (filtered, True), (from_parquet, False)]
)
def test_labels_become_a_column_of_the_frame(make, as_values, tmp_path):
    frame = make(tmp_path)
    features = frame[["a", "b", "c"]]
    model = fit(data := features.values if as_values else features)
    columns = {"label": model.labels_, "again": model.predict(data)}
    table = frame.assign(**columns, first=model.transform(data)[:, 0]).compute()
    rows = table[["a", "b", "c"]].to_numpy()
    expected = nearest(rows, model.cluster_centers_).tolist()
    assert table["label"].tolist() == table["again"].tolist() == expected
    distances = np.linalg.norm(rows - model.cluster_centers_[0], axis=1)
    np.testing.assert_allclose(table["first"], distances)


def test_on_a_cluster(client, tmp_path):
    frame = filtered(tmp_path).persist()
    model = fit(frame)
    table = frame.assign(label=model.labels_).compute()
    expected = nearest(table[["a", "b", "c"]].to_numpy(), model.cluster_centers_)
    np.testing.assert_array_equal(table["label"], expected)


@pytest.mark.parametrize("as_dataset", [False, True])
def test_a_cubes_chunks(as_dataset):
    chunks = {"y": (3, 12, 5), "x": (20, 10)}
    cube = xr.DataArray(ROWS.T.reshape(3, 20, 30), {"band": list("abc")}, ("band", "y", "x"))
    cube = cube.chunk(chunks | {"band": 1})
    model = fit(data := cube.to_dataset("band") if as_dataset else cube)
    assert model.labels_.chunks == model.predict(data).chunks == tuple(chunks.values())
    assert model.transform(data).chunks == (*chunks.values(), (3,))
    np.testing.assert_array_equal(model.labels_.ravel(), nearest(ROWS, model.cluster_centers_))


WEIGHTED = FRAME.assign(key=[f"g{n % 11}" for n in range(600)], w=np.arange(600.0) % 7)
KEYS = pd.DataFrame({"key": [f"g{n}" for n in range(9)]})
RESHAPED = {
    "set_index": lambda frame: frame.set_index("key"),
    "sort_values": lambda frame: frame.sort_values("b"),
    "merge": lambda frame: frame.merge(dd.from_pandas(KEYS, 4), on="key", broadcast=False),
    "groupby": lambda frame: frame.groupby("key").mean(split_out=3),
    "concat": lambda frame: dd.concat([frame.shuffle("key"), frame]),
    "loc": lambda frame: frame.loc[100:500],
}


@pytest.mark.parametrize("name", RESHAPED)
@pytest.mark.parametrize("place", ["threads", pytest.param("client", marks=pytest.mark.slow)])
def test_frames_that_dask_shuffles_or_slices(place, name, request):
    if place == "client":
        request.getfixturevalue("client")
    frame = RESHAPED[name](dd.from_pandas(WEIGHTED, 4))
    table, model = frame.compute(), KMeans(3, init=ROWS[:3], tol=0)
    for data, rows, weights in [
        (frame, table, "w"),
        (frame[["a", "b", "c"]].values, table[["a", "b", "c"]], None),
    ]:
        expected = clone(model).fit(rows, sample_weight=weights)
        with dask.config.set({"dkm.block-rows": 100}):
            found = clone(model).fit(data, sample_weight=weights)
        np.testing.assert_allclose(found.cluster_centers_, expected.cluster_centers_, rtol=1e-13)
        assert sorted(found.labels_.compute()) == sorted(expected.labels_)
    frame = frame.persist()
    table = frame.assign(label=model.fit(frame, sample_weight="w").labels_).compute()
    expected = nearest(table[["a", "b", "c"]].to_numpy(), model.cluster_centers_)
    np.testing.assert_array_equal(table["label"], expected)


def test_weights_from_a_shuffle_of_their_own_are_refused():
    frame = dd.from_pandas(WEIGHTED, 4).shuffle("key")
    with pytest.raises(InputError, match="name of its column"):
        KMeans(3).fit(frame[["a", "b", "c"]], sample_weight=frame["w"])


def test_an_array_that_workers_rechunk_among_themselves(client):
    model = fit(da.from_array(ROWS, chunks=(600, 1)).rechunk((50, 3), method="p2p"))
    np.testing.assert_array_equal(model.cluster_centers_, fit(ROWS).cluster_centers_)
    np.testing.assert_array_equal(model.labels_, nearest(ROWS, model.cluster_centers_))
