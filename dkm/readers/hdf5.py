"""A dataset inside a plain HDF5 file. Those beside it may hold its IDs and weights."""

from dataclasses import replace
from typing import Any

import h5py

from dkm.errors import InputError
from dkm.readers import cf, cube
from dkm.readers.arrays import Hdf5Array, is_narrow_float, open_hdf5
from dkm.readers.cube_dataset import open_dataset
from dkm.readers.options import ReadOptions, listing
from dkm.readers.refusals import HEAD_BYTES, recognise
from dkm.readers.rows import ArraySource
from dkm.readers.variables import Variable
from dkm.storage.location import is_url, open_filesystem

_CF_ATTRIBUTES = (*cf.NODATA, *cf.RANGES, *cf.PACKING)


def open_file(location: str, inside: str, options: ReadOptions) -> ArraySource:
    root = _open_root(location, options.name)
    if "obs" in root and "var" in root:
        from dkm.readers.single_cell import is_anndata, open_element

        if is_anndata(root):
            return open_element(root, inside or "X", replace(options, file=location))
    if "_NCProperties" in root.attrs:
        from dkm.readers.labelled import open_netcdf

        root.close()
        return open_netcdf(location, options, inside)
    node = root.get(inside or "/")
    if node is None:
        choices = listing(list(_datasets(root)))
        raise InputError(f"{options.name} does not exist. The file has {choices}.")
    if isinstance(node, h5py.Group):
        if all(isinstance(node.get(name), h5py.Dataset) for name in options.wanted or ["/"]):
            names = [*(options.wanted or ()), *options.named]
            return open_dataset(_members(node, names, location), set(), options)
        node = _only_matrix(node, options.name)
    array = _variable(node, location)
    rows = array.axes[:1] if array.dims or node.ndim == 2 else None
    beside = _members(node.parent, options.named, location, rows)
    return cube.open_array(array, options, beside=beside)


def _open_root(location: str, name: str) -> h5py.File:
    try:
        return open_hdf5(location)
    except OSError as error:
        if "signature not found" not in str(error):
            raise
    filesystem, path = open_filesystem(location)
    known = recognise(name, filesystem.cat_file(path, 0, HEAD_BYTES))
    raise InputError(known or f"{name} is not an HDF5 file.")


def _datasets(group: h5py.Group) -> dict[str, Any]:
    found: dict[str, Any] = {}
    group.visititems(lambda path, node: found.update({path: node}))
    return {path: node for path, node in found.items() if isinstance(node, h5py.Dataset)}


def _only_matrix(group: h5py.Group, name: str) -> h5py.Dataset:
    found = _datasets(group)
    if any("pandas_type" in node.parent.attrs for node in found.values()):
        raise InputError(f"{name} is a pandas HDFStore. Pass the result of pandas.read_hdf.")
    matrices = [
        node
        for node in found.values()
        if node.ndim > 1 and (node.dtype.kind in "biuf" or is_narrow_float(node.dtype))
    ]
    if len(matrices) == 1:
        return matrices[0]
    choices = [f"{path} {node.shape}" for path, node in found.items()]
    raise InputError(f"{name} is a group. Add one of its datasets to the path: {listing(choices)}.")


def _members(
    group: h5py.Group, names: list[str], location: str, rows: tuple[str, ...] | None = None
) -> cube.Variables:
    """Named from the group, or else from the file's root."""
    nodes = {name: group.get(name, group.file.get(name)) for name in names}
    return {
        name: replace(_variable(node, location), dims=rows or ("row",))
        if node.ndim == 1
        else _variable(node, location)
        for name, node in nodes.items()
        if isinstance(node, h5py.Dataset)
    }


def _variable(dataset: h5py.Dataset, location: str) -> Variable:
    stored = dataset.id.get_create_plist()
    for code, *_, label in map(stored.get_filter, range(stored.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            raise InputError(
                f"{dataset.name} is compressed with the HDF5 filter {label.decode() or code}. "
                "Install hdf5plugin, and set HDF5_PLUGIN_PATH to its folder of plugins."
            )
    labels = tuple(dim.label for dim in dataset.dims)
    dims = labels if labels and all(labels) and len(set(labels)) == len(labels) else None
    attrs = {key: dataset.attrs[key] for key in _CF_ATTRIBUTES if key in dataset.attrs}
    # A local dataset names its own file, which an external link makes another.
    return Variable(Hdf5Array(dataset, location if is_url(location) else None), dims, attrs)
