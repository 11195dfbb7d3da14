"""Write outputs.tar.xz: inputs, and what dkm 0.1.0 (commit e6511a2) made of them.

Run it with that version first on PYTHONPATH. test_released.py reads the archive.
"""

import hashlib
import io
import json
import re
import shutil
import tarfile
import tempfile
from contextlib import chdir, redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import xarray
import zarr

from dkm import KMeans
from dkm.cli import main
from dkm.progress import Display
from dkm.report import report_html

ARCHIVE = Path(__file__).resolve().with_name("outputs.tar.xz")
FINISHED = {
    "csv.zarr": "fit people.csv -k 3 --id-column name --scale standardize --distances",
    "parquet.zarr": "fit people.parquet -k 3 --columns c,a --weights b --metric manhattan",
    "cube.zarr": "fit cube.nc -k 3",
    "raster.zarr": "fit bands.tif -k 3 --metric cosine",
    "sweep.zarr": "sweep people.csv -k 2:4 --id-column name",
    "labels.zarr": "predict csv.zarr people.parquet",
}
# Each command, with the stage at which it is stopped and the steps of it that are done by then.
UNFINISHED = {
    "lloyd.zarr": ("fit noise.zarr -k 9 --init forgy --tol 0 --max-iter 12", "iterating", 4),
    "search.zarr": ("fit noise.zarr -k 9 --max-iter 5", "seeding", 1),
    "parallel.zarr": ("fit noise.zarr -k 9 --init k-means|| --max-iter 5", "seeding", 2),
    "macqueen.zarr": (
        "fit noise.zarr -k 4 --init forgy --algorithm macqueen --max-iter 5",
        "iterating",
        1,
    ),
    "hartigan.zarr": (
        "fit noise.zarr -k 4 --init forgy --algorithm hartigan-wong --max-iter 5",
        "iterating",
        1,
    ),
    "ks.zarr": ("sweep few.npy -k 4:6 --init forgy", "iterating", 3),
}


class Stop(BaseException):
    pass


def digest(result):
    """Of all that must not depend on how a job was run, for each model of a result."""
    root, hashed = zarr.open_group(result, mode="r"), hashlib.sha256()
    for group in (root, *(root[name] for name in sorted(root.group_keys()) if name[0] == "k")):
        summary = group.attrs["summary"]
        hashed.update(repr([summary.get(key) for key in ("inertia", "n_iter", "best_k")]).encode())
        for name in ("centers", "counts", "labels"):
            hashed.update(group[name][...].tobytes())
    return hashed.hexdigest()


def captions(page):
    """A report's figures and the words under its plots."""
    return re.findall(r"<h3>.*?</h3>|<b>[^<]*</b>mean silhouette|The dashed line.*?\d\.\d\d", page)


def write_inputs():
    random = np.random.default_rng(0)
    rows = 10 + 20 * np.eye(3)[random.integers(3, size=120)] + random.normal(size=(120, 3))
    people = pd.DataFrame(rows.round(3), columns=list("abc"))
    people.insert(0, "name", [f"p{number}" for number in range(120)])
    people.to_csv("people.csv", index=False)
    people.to_parquet("people.parquet", index=False)
    pixels = rows.T.reshape(3, 10, 12).astype(np.float32)
    pixels[0, 0, 0] = np.nan
    coordinates = {"band": list("abc"), "y": np.arange(10.0)[::-1], "x": np.arange(12.0)}
    cube = xarray.DataArray(pixels, coordinates)
    cube.to_dataset("band").to_netcdf("cube.nc")
    cube.assign_coords(band=[1, 2, 3]).rio.write_crs(32633).rio.to_raster("bands.tif")
    return people


def write_noise():
    """Too large for the archive. NumPy never changes the values that a RandomState gives."""
    noise = np.random.RandomState(0).random_sample((60_000, 3))
    zarr.create_array("noise.zarr", data=noise, chunks=(25_000, 3))
    np.save("few.npy", noise[:900])


def run(command, output):
    with redirect_stdout(io.StringIO()) as out:
        assert main([*command.split(), "-o", output, "--json"]) == 0
    return json.loads(out.getvalue())


def interrupt(command, output, stage, steps):
    """Returns the iteration that was reached."""
    iterations = []

    def advance(display, progress):
        if progress.stage == stage:
            iterations.append(progress.iteration)
        if len(iterations) == steps:
            raise Stop

    with patch.object(Display, "advance", advance), suppress(Stop):
        run(command, output)
    assert not Path(output).exists() and Path(f"{output}.partial/checkpoint.npz").exists()
    return iterations[-1]


def write_outputs():
    model = KMeans(3, id_column="name", random_state=0).fit(write_inputs())
    model.save("saved.zarr")
    expected = {"saved.zarr": {}}
    for name, command in FINISHED.items():
        run(command, name)
        expected[name] = {}
    for name in expected.keys() - {"labels.zarr"}:
        expected[name]["captions"] = captions(report_html(name))
    write_noise()
    for name, (command, stage, steps) in UNFINISHED.items():
        run(command, "whole.zarr")
        expected[name] = {"digest": digest("whole.zarr")}
        shutil.rmtree("whole.zarr")
        expected[name]["iteration"] = interrupt(command, name, stage, steps)
    shutil.rmtree("noise.zarr")
    Path("few.npy").unlink()
    Path("expected.json").write_text(json.dumps(expected))


def pack(folder):
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for path in sorted(filter(Path.is_file, Path().rglob("*"))):
            content = path.read_bytes().replace(bytes(folder), b"/data")
            member = tarfile.TarInfo(str(path))
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


if __name__ == "__main__":
    import rioxarray  # noqa: F401

    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_outputs()
        pack(Path.cwd())
