"""The matrix's other inputs and outputs, as a script around a peer would read and write them."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.matrix_cases import INPUTS, OUTPUTS, Case

N_FILES = 20


def input_of(case: Case, folder: Path) -> Path:
    return folder / INPUTS.get(case.operation, "rows.zarr")


def write_input(case: Case, rows: np.ndarray, folder: Path) -> None:
    import h5py
    import pandas as pd

    path = input_of(case, folder)
    if case.operation == "parquet":
        pd.DataFrame(rows).add_prefix("x").to_parquet(path)
    elif case.operation == "hdf5":
        with h5py.File(path, "w") as file:
            file["rows"] = rows
    elif case.operation == "files":
        path.mkdir()
        for number, part in enumerate(np.array_split(rows, N_FILES)):
            np.save(path / f"{number:02}.npy", part)


def read_input(case: Case, folder: Path) -> np.ndarray:
    path = input_of(case, folder)
    if case.operation == "parquet":
        import pandas as pd

        return np.ascontiguousarray(pd.read_parquet(path))
    if case.operation == "hdf5":
        import h5py

        with h5py.File(path) as file:
            return np.asarray(file["rows"])
    if case.operation == "files":
        return np.concatenate([np.load(part) for part in sorted(path.iterdir())])
    import zarr

    return np.asarray(zarr.open_array(path))


def write_output(case: Case, rows: np.ndarray, model: Any, folder: Path) -> None:
    if case.operation not in OUTPUTS:
        return
    path = folder / f"peer-{OUTPUTS[case.operation]}"
    if case.operation == "labels":
        np.save(path, model.labels_)
        return
    import pandas as pd

    table = pd.DataFrame({"label": model.labels_}).reset_index()
    if case.operation == "grouped":
        table["distance"] = np.linalg.norm(rows - model.cluster_centers_[model.labels_], axis=1)
        table = table.sort_values(["label", "distance"])
    table.to_parquet(path)
