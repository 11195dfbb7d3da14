"""`--labels`: the labels as a .npy, GeoTIFF or NetCDF file, or as a file for each input file."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from dkm.errors import InputError, RunError
from dkm.files import Files
from dkm.jobs import Job
from dkm.monitor import counting
from dkm.readers.files import RASTER, is_pattern, kind_of
from dkm.source import InputDescription, Source
from dkm.storage.arrays import get_array
from dkm.storage.extras import Extra, Finished
from dkm.storage.label_arrays import Labels, write_npy
from dkm.storage.paths import StoragePath
from dkm.storage.result_reading import stored_description

_TIFF, _NETCDF = (".tif", ".tiff"), (".nc", ".nc4")


def labels_at(location: str, job: Job) -> Extra:
    path = StoragePath.at(location)
    if path.file_format in (".npy", *_TIFF, *_NETCDF):
        return LabelFile(location)
    if path.file_format or path.name.lower().endswith(".zarr"):
        raise InputError(
            f"--labels must end in .npy, .tif or .nc, or name a folder, but is {path}. For "
            "Parquet or CSV, use --table."
        )
    is_one_file = len(job.inputs) == 1 and not (job.settings.stack or is_pattern(job.inputs[0]))
    return LabelFolder(location, is_one_file)


class LabelFile(Extra):
    option = "--labels"
    reads_input = False

    def __init__(self, location: str) -> None:
        super().__init__(location)
        suffix = self.path.file_format
        if suffix != ".npy" and not find_spec("rasterio" if suffix in _TIFF else "netCDF4"):
            raise InputError(f"To write {self.path}, install dkm[cubes].")

    def check_input(self, source: Source) -> None:
        if self.path.file_format in _TIFF:
            many = source.description.files is not None and len(source.shape) == 1
            advice = (
                "Name a folder, for a file for each input file." if many else "Use .nc or .npy."
            )
            _check_raster(source.description, source.shape, str(self.path), advice, set())

    def fill(self, draft: StoragePath, job: Finished) -> None:
        labels, k = _labels(job), len(job.model.centers)
        if self.path.file_format == ".npy":
            with counting(job.source.n_rows):
                return write_npy(draft.path, labels)
        with _writing(self.path), counting(job.source.n_rows):
            if self.path.file_format in _TIFF:
                from dkm.storage.geotiff import write_geotiff

                return write_geotiff(draft.path, labels, job.source.description, k, _palette(job))
            from dkm.storage.netcdf import write_netcdf

            return write_netcdf(draft.path, labels, stored_description(job.result), k)


class LabelFolder(Extra):
    option = "--labels"
    suffixes = (".npy", ".tif")
    reads_input = False

    def __init__(self, location: str, is_one_file: bool) -> None:
        super().__init__(location)
        self._is_one_file = is_one_file

    def check_input(self, source: Source) -> None:
        files = self._files(source)
        names = _names(files)
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(
                f"Two input files would both have their labels in {self.path / repeated[0]}. "
                "Name each file once, or use --table."
            )
        checked: set[int] = set()
        for n, name in enumerate(names):
            if name.endswith(".tif"):
                assert files.describe is not None
                called = str(self.path / name)
                _check_raster(files.describe(n), files.shapes[n], called, "Use --table.", checked)

    def fill(self, draft: StoragePath, job: Finished) -> None:
        files, labels, k = self._files(job.source), _labels(job), len(job.model.centers)
        names = _names(files)
        palette = _palette(job) if any(name.endswith(".tif") for name in names) else None
        with counting(job.source.n_rows):
            for n, name in enumerate(names):
                part = labels.part(files.box(n), files.shapes[n])
                with _local(draft / name) as path:
                    if name.endswith(".npy"):
                        write_npy(path, part)
                        continue
                    from dkm.storage.geotiff import write_geotiff

                    assert files.describe is not None
                    with _writing(self.path / name):
                        write_geotiff(path, part, files.describe(n), k, palette)

    def recipe(self, job: Finished) -> Any:
        files = self._files(job.source)
        return [_names(files), [list(map(int, shape)) for shape in files.shapes]]

    def _files(self, source: Source) -> Files:
        """One file is a list of one, and so are files that lie side by side as features."""
        description = source.description
        if description.files is not None:
            return description.files
        joint = "labels.tif" if description.grid_mapping else "labels.npy"
        path = (self._is_one_file and description.location) or joint
        return Files([path], [source.shape], source.shape, describe=lambda _: description)


def _names(files: Files) -> list[str]:
    each = zip(files.stems, files.paths, files.shapes, strict=True)
    return [
        stem + (".tif" if kind_of(path) == RASTER and len(shape) > 1 else ".npy")
        for stem, path, shape in each
    ]


def _labels(job: Finished) -> Labels:
    return Labels.of(get_array(job.result, "labels"), job.settings.memory)


def _check_raster(
    description: InputDescription, shape: tuple[int, ...], name: str, advice: str, seen: set[int]
) -> None:
    """`seen` holds the systems that have passed."""
    from dkm.storage.geotiff import checked_grid, holds_crs

    try:
        grid = checked_grid(description, shape)
        if id(grid.crs) not in seen and not holds_crs(grid):
            raise InputError("that format cannot describe their CRS")
    except InputError as error:
        raise InputError(
            f"{name} cannot hold these labels as a GeoTIFF: {error}. {advice}"
        ) from None
    seen.add(id(grid.crs))


def _palette(job: Finished) -> dict[int, tuple[int, ...]] | None:
    from dkm.selection.colours import cluster_colours
    from dkm.storage.geotiff import MOST_COLOURS

    if len(job.model.centers) > MOST_COLOURS:
        return None
    colours = np.round(255 * cluster_colours(job.model.centers)).astype(int)
    return {label: (*colour, 255) for label, colour in enumerate(colours.tolist())}


@contextmanager
def _local(file: StoragePath) -> Iterator[str]:
    """Where to write a file of a draft folder."""
    if file.local:
        Path(file.path).parent.mkdir(parents=True, exist_ok=True)
        yield file.path
    else:
        with file.drafting() as spool:
            yield spool.path
            file.replace_with(spool)


@contextmanager
def _writing(path: StoragePath) -> Iterator[None]:
    """GDAL and NetCDF do not pass on the system's reason."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if getattr(error, "errno", None):
            raise
        cause = str(error.__cause__ or error).rstrip(".")
        raise RunError(f"Cannot write {path}: {cause}. Is the disk full?") from None
