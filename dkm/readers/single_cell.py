"""AnnData: in Zarr, in .h5ad, or as an object. Cell names become the IDs."""

from dataclasses import replace
from typing import Any

import numpy as np
import zarr

from dkm.errors import InputError
from dkm.readers import cube, zarr_store
from dkm.readers.arrays import Array, Hdf5Array, MemoryArray
from dkm.readers.objects import as_array, is_instance
from dkm.readers.options import ReadOptions, listing
from dkm.readers.rows import ArraySource
from dkm.readers.variables import Variable
from dkm.readers.zarr_array import ZarrArray

SPARSE_ENCODINGS = ("csr_matrix", "csc_matrix")


def is_anndata(group: Any) -> bool:
    if group.attrs.get("encoding-type") == "anndata":
        return True
    frames = [_member(group, name) for name in ("obs", "var")]
    return all(frame is not None and _is_frame(frame) for frame in frames)


def open_element(root: Any, path: str, options: ReadOptions) -> ArraySource:
    """`path` is X, raw/X, layers/NAME or obsm/NAME."""
    element = _member(root, path)
    if element is None or not (_is_array(element) or _is_sparse(element) or _is_frame(element)):
        raise InputError(
            f"{options.name}: there is no matrix at {path}. The choices are "
            f"{listing(_matrices(root))}."
        )
    obs = _member(root, "obs")
    index, *others = _columns(obs)
    wanted = [index, *(name for name in others if name in options.named)]
    cells = {name: Variable(_column(obs, name, options), ("row",)) for name in wanted}
    values: Array
    if _is_frame(element) and not _is_array(element):
        import anndata

        frame = anndata.io.read_elem(element).select_dtypes(["number", "bool"])
        values = MemoryArray(frame.to_numpy(np.float64, na_value=np.nan))
        names = list(frame.columns)
    else:
        values, names = open_matrix(element, options), None
        if not path.startswith("obs"):
            var = _member(root, "raw/var" if path.startswith("raw/") else "var")
            names = [str(name) for name in _column(var, _columns(var)[0], options)[:]]
    source = _open(values, names, cells, index, options)
    source.description = replace(source.description, annotations=tuple(others))
    return source


def open_object(data: Any, options: ReadOptions) -> ArraySource:
    """An AnnData or its `raw`."""
    if data.X is None:
        raise InputError("The AnnData object has no X. Pass one of its layers or obsm entries.")
    values = as_array(data.X, options)
    index = data.obs_names.name or "_index"
    wanted = [name for name in getattr(data, "obs", ()) if name in options.named]
    columns = {index: data.obs_names, **{name: data.obs[name] for name in wanted}}
    cells = {n: Variable(MemoryArray(np.asarray(c)), ("row",)) for n, c in columns.items()}
    return _open(values, list(data.var_names), cells, index, options)


def _open(
    values: Array, names: list[str] | None, cells: cube.Variables, index: str, options: ReadOptions
) -> ArraySource:
    if index == "_index":
        index = "obs_names"
        cells[index] = cells.pop("_index")
    ids = {index, options.settings.id_column} - {options.settings.weights}
    coordinates = {name: column for name, column in cells.items() if name in ids}
    matrix = Variable(values, attrs={"id_column": index})
    return cube.open_array(matrix, options, coordinates, names=names, beside=cells)


def open_matrix(element: Any, options: ReadOptions) -> Array:
    if _is_array(element):
        return _as_array(element, options)
    from dkm.readers.sparse import StoredCsr, transposed

    parts = [_member(element, name) for name in ("data", "indices", "indptr")]
    if any(part is None for part in parts):
        raise InputError(f"{options.name} lacks the data, indices or indptr of a sparse matrix.")
    data, indices, indptr = (_as_array(part, options) for part in parts)
    by_rows = element.attrs["encoding-type"] == "csr_matrix"
    shape = [int(size) for size in element.attrs["shape"]]
    count, width = shape if by_rows else reversed(shape)
    if indptr.shape != (count + 1,) or not data.shape == indices.shape == (indptr[count:][0],):
        raise InputError(f"The sparse matrix {options.name} is damaged: its arrays do not agree.")
    stored = StoredCsr(data, indices, indptr, width, options.name)
    return stored if by_rows else transposed(stored, options)


def _column(frame: Any, name: str, options: ReadOptions) -> Array:
    if _is_array(frame):  # before version 0.7, a frame was one array of records
        return MemoryArray(frame[:][name])
    column = _member(frame, name)
    if column.attrs.get("encoding-type") == "nullable-string-array":
        column = _member(column, "values")
    if _is_array(column) and "categories" not in column.attrs:
        return _as_array(column, options)
    import anndata

    read = anndata.io.read_elem
    # An array of codes has its categories elsewhere in the frame.
    values = read(frame)[name] if _is_array(column) else read(column)
    is_number = getattr(values.dtype, "kind", "O") in "biuf"
    if is_number and hasattr(values.dtype, "numpy_dtype") and name not in options.weights_and_ids:
        known = values.to_numpy(values.dtype.numpy_dtype, na_value=0)  # a float would round them
        return MemoryArray(np.ma.masked_array(known, values.isna()))
    return MemoryArray(values.to_numpy(float, na_value=np.nan) if is_number else np.asarray(values))


def _as_array(array: Any, options: ReadOptions) -> Array:
    return ZarrArray(array) if isinstance(array, zarr.Array) else Hdf5Array(array, options.file)


def _columns(frame: Any) -> list[str]:
    """The index comes first."""
    if _is_array(frame):
        return list(frame.dtype.names)
    return [frame.attrs["_index"], *frame.attrs.get("column-order", ())]


def _matrices(root: Any) -> list[str]:
    paths = [path for path in ("X", "raw/X") if _member(root, path) is not None]
    for kind in ("layers", "obsm"):
        if (group := _member(root, kind)) is not None and not _is_array(group):
            names = zarr_store.names_in(group) if isinstance(group, zarr.Group) else group
            paths += [f"{kind}/{name}" for name in names]
    return paths


def _member(group: Any, path: str) -> Any:
    return zarr_store.child(group, path) if isinstance(group, zarr.Group) else group.get(path)


def _is_array(element: Any) -> bool:
    return isinstance(element, zarr.Array) or is_instance(element, "h5py", "Dataset")


def _is_sparse(element: Any) -> bool:
    return element.attrs.get("encoding-type") in SPARSE_ENCODINGS


def _is_frame(element: Any) -> bool:
    return bool(element.dtype.names) if _is_array(element) else "_index" in element.attrs
