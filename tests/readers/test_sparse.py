import anndata
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr
from reading import assert_reads, read_all

from dkm.errors import InputError
from dkm.readers import open_source
from dkm.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MATRIX = scipy.sparse.random_array((40, 9), density=0.2, rng=0, format="csr")
DENSE = MATRIX.toarray()
CELLS = [f"cell-{n}" for n in range(40)]


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok"])
def test_scipy_layouts(layout):
    source = open_source(MATRIX.asformat(layout))
    assert source.sparse
    assert_reads(source, DENSE)


def test_rows_in_memory_are_views():
    assert np.shares_memory(open_source(MATRIX).read((slice(3, 9),)).rows.data, MATRIX.data)


def test_duplicates_are_summed_and_the_matrix_is_left_alone():
    matrix = scipy.sparse.csr_matrix(([1, 2, 3, 4], [1, 0, 1, 0], [0, 3, 4]))
    assert_reads(open_source(matrix), [[2, 4], [4, 0]])
    assert matrix.data.tolist() == [1, 2, 3, 4]
    assert_reads(open_source(matrix, Settings(nodata=0)), [[2, 4], [np.nan, np.nan]])
    assert_reads(open_source(MATRIX > 0.5), DENSE > 0.5)


@pytest.mark.parametrize("chunks", [(7, 9), (7, 4)])
def test_dask_arrays_of_sparse_blocks(chunks):
    source = open_source(da.from_array(DENSE, chunks).map_blocks(scipy.sparse.csr_matrix))
    assert source.sparse
    assert_reads(source, DENSE)


@pytest.fixture
def atlas():
    obs = pd.DataFrame({"mass": np.arange(40.0), "batch": pd.Categorical(["a", "b"] * 20)}, CELLS)
    data = anndata.AnnData(MATRIX, obs, pd.DataFrame(index=list("ABCDEFGHI")))
    data.layers.update(dense=DENSE * 2, columns=MATRIX.tocsc())
    data.obsm.update(X_pca=DENSE[:, :3], scores=pd.DataFrame({"s": DENSE[:, 0]}, CELLS))
    data.raw = data[:, :4].copy()
    return data


@pytest.mark.parametrize("name", ["v2.zarr", "v3.zarr", "atlas.h5ad"])
def test_anndata(atlas, tmp_path, name):
    path = tmp_path / name
    if "zarr" in name:
        anndata.io.write_elem(zarr.create_group(path, zarr_format=int(name[1])), "/", atlas)
    else:
        atlas.write_h5ad(path)
    for inside, expected in {
        "": DENSE,
        "X": DENSE,
        "raw/X": DENSE[:, :4],
        "layers/dense": DENSE * 2,
        "layers/columns": DENSE,
        "obsm/X_pca": DENSE[:, :3],
        "obsm/scores": DENSE[:, :1],
    }.items():
        source = open_source(path / inside)
        assert_reads(source, expected)
        assert source.description.ids[5:8].tolist() == CELLS[5:8]
    source = open_source(path, Settings(weights="mass", id_column="batch"), features=("C", "A"))
    assert_reads(source, DENSE[:, [2, 0]], np.arange(40))
    assert source.description.ids[:3].tolist() == ["a", "b", "a"]
    with pytest.raises(InputError, match="obsm/X_pca"):
        open_source(path / "obsm")


def test_anndata_objects(atlas, tmp_path):
    atlas.write_h5ad(tmp_path / "a.h5ad")
    backed = anndata.read_h5ad(tmp_path / "a.h5ad", backed="r")
    for data, rows in ((atlas, slice(None)), (backed, slice(None)), (atlas[5:], slice(5, None))):
        source = open_source(data)
        assert_reads(source, DENSE[rows])
        assert source.description.ids[:].tolist() == CELLS[rows]


def test_raw_and_backed_matrices(atlas, tmp_path):
    atlas.write_h5ad(tmp_path / "a.h5ad")
    backed = anndata.read_h5ad(tmp_path / "a.h5ad", backed="r")
    assert_reads(open_source(backed.X), DENSE)
    for data in (atlas, backed):
        assert_reads(open_source(data.raw, features=("C", "A")), DENSE[:, [2, 0]])


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_sparse_and_dense_files_join(atlas, tmp_path, names, monkeypatch):
    monkeypatch.setattr("dkm.readers.joined._CONVERTED_BYTES", 500)
    atlas.write_h5ad(tmp_path / "a.h5ad")
    obs = atlas.obs.rename_axis("barcode")
    anndata.AnnData(DENSE[:, ::-1], obs, atlas.var[::-1]).write_h5ad(tmp_path / "b.h5ad")
    source = open_source([tmp_path / f"{name}.h5ad" for name in names], features=tuple("ABCDEFGHI"))
    assert source.sparse and source.description.ids[:].tolist() == CELLS * 2
    assert_reads(source, np.vstack([DENSE, DENSE]))


def test_annotations_with_gaps_are_kept_in_their_types(atlas, tmp_path):
    columns = {"code": [2**60 + 1, None] * 20, "ok": [None, True] * 20}
    atlas.obs = atlas.obs.assign(**{name: pd.array(each) for name, each in columns.items()})
    atlas.write_h5ad(tmp_path / "a.h5ad")
    for name, column in open_source(tmp_path / "a.h5ad", keep=tuple(columns)).kept.items():
        assert repr(next(column.batches((slice(0, 40),))).to_pylist()) == repr(columns[name])
    with pytest.raises(InputError, match="Did you mean 'batch'"):
        open_source(tmp_path / "a.h5ad", keep=("batches",))


def test_columns_larger_than_the_budget_are_turned_in_slabs(tmp_path):
    matrix = scipy.sparse.random_array((3000, 200), density=0.1, rng=0, format="csc")
    anndata.AnnData(matrix).write_zarr(tmp_path / "a.zarr")
    with open_source(
        tmp_path / "a.zarr", Settings(memory=2**20), temporary=tmp_path / "t"
    ) as source:
        assert_reads(source, matrix.toarray())
        assert list((tmp_path / "t").iterdir())
    assert not list((tmp_path / "t").iterdir())


@pytest.mark.parametrize(("part", "value"), [("indices", 9), ("indices", -1), ("indptr", 60)])
def test_a_damaged_sparse_matrix(atlas, tmp_path, part, value):
    atlas.write_zarr(tmp_path / "a.zarr")
    zarr.open_array(tmp_path / "a.zarr/X" / part)[5] = value
    with pytest.raises(InputError, match="damaged"):
        read_all(open_source(tmp_path / "a.zarr"))
