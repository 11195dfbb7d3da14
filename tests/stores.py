"""Write an input, and see what is on disk afterwards."""

from pathlib import Path

import zarr


def store(path, rows, chunk_rows=250):
    zarr.create_array(path, data=rows, chunks=(chunk_rows, *rows.shape[1:]), overwrite=True)
    return path


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def stored_bits(result):
    """All of a stored result that must not depend on how the job was run."""
    group = zarr.open_group(result, mode="r")
    summary = group.attrs["summary"]
    arrays = [group[name][...].tobytes() for name in ("centers", "counts", "labels")]
    return summary["inertia"], summary["n_iter"], *arrays
