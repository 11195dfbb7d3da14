"""Files of centres, .npy or CSV: written by `--centers`, and read by `--init` and `predict`."""

import csv
import io
import re
import warnings
from typing import Any

import numpy as np

from dkm import values
from dkm.boxes import whole
from dkm.errors import InputError
from dkm.jobs import CENTERS_SUFFIXES
from dkm.readers import open_source
from dkm.settings import checked
from dkm.storage.extras import Extra, Finished
from dkm.storage.paths import StoragePath

Names = tuple[str, ...] | None

_BATCH_VALUES = 2**18
_ESCAPED = re.compile(r"^'(?=\s*[=+\-@＝＋－＠]|[\t\r\n])")


class CentersFile(Extra):
    option = "--centers"
    other = "other centres"
    reads_input = False

    def __init__(self, location: str) -> None:
        super().__init__(location)
        if self.path.file_format not in (".npy", ".csv"):
            raise InputError(f"--centers must end in .npy or .csv, but is {self.path}.")

    def fill(self, draft: StoragePath, job: Finished) -> None:
        centers = job.model.cluster_centers
        with draft.open("wb") as file:
            if self.path.file_format == ".npy":
                np.save(file, np.ascontiguousarray(centers))
            else:
                _write_csv(file, centers, job.model.feature_names)


def _write_csv(file: Any, centers: np.ndarray, names: Names) -> None:
    """Every name is in quotes and no number is, so that a band's number shows to be a name."""
    import pyarrow as pa
    import pyarrow.compute as pc

    from dkm.storage.label_table import as_text

    d = centers.shape[1]
    header = as_text(pa.array(names or _unnamed(d), pa.string())).to_pylist()
    quoted = ('"' + name.replace('"', '""') + '"' for name in header)
    file.write(f"{','.join(quoted)}\n".encode())
    step = max(1, _BATCH_VALUES // d)
    for start in range(0, len(centers), step):  # as one column: a CSV writer is slow on thousands
        cells = pa.array(centers[start : start + step].ravel()).cast(pa.string())
        rows = pa.ListArray.from_arrays(np.arange(0, len(cells) + 1, d), cells)
        file.write("\n".join([*pc.binary_join(rows, ",").to_pylist(), ""]).encode())


def _unnamed(d: int) -> tuple[str, ...]:
    return tuple(f"feature_{n}" for n in range(d))


def names_centers(path: str) -> bool:
    """Whether a path names a file of centres, rather than a result."""
    stored = StoragePath.at(path)
    is_named_so = stored.file_format in CENTERS_SUFFIXES
    if not is_named_so and (stored / "zarr.json").exists():  # which needs no right to list
        return False
    return stored.is_file() if stored.exists() else is_named_so


def read_centers(path: str) -> tuple[np.ndarray, Names]:
    """Checked centres, and the names of their features if they have any."""
    stored = StoragePath.at(path)
    if not stored.exists():
        raise InputError(f"There is no file of centres at {stored}.")
    is_text = stored.file_format in CENTERS_SUFFIXES[1:]
    centers, names = _read_text(stored) if is_text else (_read_npy(stored), None)
    return checked_centers(centers, f"The centres in {stored}"), names


def checked_centers(given: Any, called: str) -> np.ndarray:
    centers = checked(values.Start(), given, called)
    if not centers.size:
        raise InputError(f"{called} must be a k x d array, not one of shape {centers.shape}.")
    return centers


def _read_npy(stored: StoragePath) -> np.ndarray:
    try:
        with stored.open() as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InputError(f"{stored} is not a .npy file of centres: {error}") from error


def _read_text(stored: StoragePath) -> tuple[np.ndarray, Names]:
    centers, names = _read_own(stored) or _read_table(stored)
    if names and names[0] in ("cluster", "label") and _counts_up(centers[:, 0]) and names[1:]:
        centers, names = centers[:, 1:], names[1:]
    d = centers.shape[1]
    if names is None or names in (_unnamed(d), tuple(map(str, range(d)))):
        return centers, None
    return centers, tuple(_ESCAPED.sub("", name) for name in names)


def _counts_up(column: np.ndarray) -> bool:
    """From 0, or from 1 as in R."""
    return column[0] in (0, 1) and bool((np.diff(column) == 1).all())


def _read_own(stored: StoragePath) -> tuple[np.ndarray, Names] | None:
    """A file as `--centers` writes it, of which every row and column counts."""
    with stored.open() as file, io.TextIOWrapper(file, "utf-8-sig", newline="") as text:
        try:
            names = next(csv.reader(text, quoting=csv.QUOTE_NONNUMERIC))
            if not all(name and isinstance(name, str) for name in names):
                return None
            with warnings.catch_warnings(action="ignore"):  # about a file with no rows
                centers = np.loadtxt(text, delimiter=",", ndmin=2)
        except (ValueError, StopIteration, csv.Error):
            return None
    return (centers, tuple(names)) if len(centers) and centers.shape[1] == len(names) else None


def _read_table(stored: StoragePath) -> tuple[np.ndarray, Names]:
    with open_source(stored.url) as source:
        if blank := source.description.blank:
            raise InputError(
                f"Column {blank[0]!r} of {stored} has no values. Fill it in, or delete it. Centres "
                "that are NaN in a feature on purpose can be given as a .npy file."
            )
        centers, names = np.array(source.read(whole(source.shape)).rows), source.feature_names
    centers = centers[~np.isnan(centers).all(axis=1)]  # a spreadsheet's empty rows
    if names is None or names == tuple(map(str, range(centers.shape[1]))):
        with stored.open() as file:
            cells = re.split(rb"[,;\t ]", file.readline().removeprefix(b"\xef\xbb\xbf").strip())
        is_read = all(map(bytes.isdigit, cells)) and list(map(int, cells)) == centers[0].tolist()
        if is_read and len(set(cells)) == len(cells) and centers[0].all() and (centers % 1).any():
            raise InputError(
                f"The first row of {stored} could be a centre, or the numbers of bands. Put names "
                "in double quotes, or give a centre's values a decimal point."
            )
    return centers, names
