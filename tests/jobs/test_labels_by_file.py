"""With many input files: a file of labels for each, and each row's file in the table."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from command_line import dkm, refusal, summary_of
from rasterio import Affine
from scipy.spatial.distance import cdist
from synthetic import three_groups
from test_label_files import cube, position, scene, stored, through_gdal

from dkm import load_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

EDGES = {"a2": (0, 250), "a3": (250, 250), "a10": (250, 251), "sub/a2": (251, 600)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shards(suffix):
    rows = three_groups()
    Path("parts/sub").mkdir(parents=True)
    for stem, (start, stop) in EDGES.items():
        frame = pd.DataFrame(rows[start:stop], columns=list("abc"))
        save = {".npy": lambda path, frame=frame: np.save(path, frame.values)}
        save |= {
            ".parquet": frame.to_parquet,
            ".csv": lambda path, f=frame: f.to_csv(path, index=0),
        }
        save[suffix](f"parts/{stem}{suffix}")
    return rows


@pytest.mark.parametrize("suffix", [".npy", ".parquet", ".csv"])
@pytest.mark.parametrize(
    "command", [("fit", "-k", 3), ("sweep", "-k", "2:4"), ("predict", "C.npy")]
)
def test_each_shard_gets_its_labels_and_each_row_its_file(suffix, command):
    rows = shards(suffix)
    np.save("C.npy", rows[:4])
    dkm(*command, "parts", "-o", "out.zarr", "--labels", "units", "--table", "t.csv")
    centers = rows[:4] if "predict" in command else load_model("out.zarr").cluster_centers_
    nearest, table = cdist(rows, centers).argmin(axis=1), pd.read_csv("t.csv")
    assert len(list(Path("units").rglob("*.*"))) == len(EDGES)
    assert list(table) == ["row", "file", "row_in_file", "label"]
    for stem, (start, stop) in EDGES.items():
        np.testing.assert_array_equal(np.load(f"units/{stem}.npy"), nearest[start:stop])
        own = table[table.file == stem + suffix]
        assert own.row.tolist() == list(range(start, stop))
        assert own.row_in_file.tolist() == list(range(stop - start))


def test_a_folder_is_mended_and_follows_the_files_of_a_new_job():
    shards(".npy")
    fit = ("fit", "parts", "-k", 3, "-o", "out.zarr", "--labels", "units")
    dkm(*fit)
    Path("units/a10.npy").unlink()
    dkm(*fit)
    assert Path("units/a10.npy").exists()
    Path("parts/a2.npy").unlink()
    dkm(*fit, "--overwrite")
    assert sorted(path.name for path in Path("units").iterdir()) == ["a10.npy", "a3.npy", "sub"]


def test_a_folder_never_joins_its_input():
    shards(".npy")
    for given, labels in [("parts", "parts/units"), ("parts/**/*.npy", "parts/units")]:
        assert "would change" in refusal("fit", given, "-k", 3, "-o", "o.zarr", "--labels", labels)
    dkm("fit", "parts/*.npy", "-k", 3, "-o", "o.zarr", "--labels", "parts/units")


def test_each_tile_gets_its_own_grid_and_all_share_their_colours_and_areas():
    shapes = [(300, 270), (9, 11), (1, 20)]
    for n, shape in enumerate(shapes):
        scene(f"tiles/{n}.tif", shape, transform=Affine(30, 0, 5e5 + 9000 * n + 1 / 3, 0, -30, 4e6))
    fit = ("fit", "tiles", "-k", 4, "-o", "out.zarr", "--labels")
    assert "Name a folder" in refusal(*fit, "one.tif")
    areas = summary_of(*fit, "maps", "--memory", "16MB")["areas"]
    model, counts = load_model("out.zarr"), np.zeros(4)
    for n in range(len(shapes)):
        assert position(f"maps/{n}.tif") == position(f"tiles/{n}.tif")
        labels = through_gdal(f"maps/{n}.tif")
        np.testing.assert_array_equal(labels, np.squeeze(model.predict(f"tiles/{n}.tif").compute()))
        counts += np.bincount(labels[labels >= 0], minlength=4)
    assert areas == pytest.approx(900 * counts)
    scene("tiles/3.tif", (5, 5), transform=Affine(10, 0, 5e5, 0, -10, 3.9e6))
    assert "differ in size" in summary_of(*fit, "maps", "--overwrite")["notes"][-1]


def test_a_stack_is_one_image():
    bands = [scene("B2.tif", (9, 11)), scene("B3.tif", (9, 11))]
    fit = ("fit", *bands, "--stack", "-k", 3, "-o", "out.zarr", "--labels")
    assert "areas" in summary_of(*fit, "L.tif")
    dkm(*fit, "maps")
    dkm(*fit, "L.nc")
    assert position("L.tif") == position("B2.tif")
    assert position("L.nc")[2].almost_equals(position("B2.tif")[2])
    np.testing.assert_array_equal(through_gdal("L.nc"), stored())
    assert [path.read_bytes() for path in Path("maps").iterdir()] == [Path("L.tif").read_bytes()]


def test_files_that_join_along_time():
    data = cube().transpose("y", "time", "x")
    for name, dates in {"a": [0, 1], "b": [2]}.items():
        data.isel(time=dates).to_netcdf(f"{name}.nc")
    fit = ("fit", "a.nc", "b.nc", "-k", 3, "-o", "out.zarr", "--labels")
    dkm(*fit, "units", "--table", "t.parquet")
    dkm(*fit, "L.tif")
    np.testing.assert_array_equal(np.load("units/a.npy"), stored()[:, :2])
    np.testing.assert_array_equal(np.load("units/b.npy"), stored()[:, 2:])
    np.testing.assert_array_equal(through_gdal("L.tif"), stored().transpose(1, 0, 2))
    own = pd.read_parquet("t.parquet").query("file == 'b.nc'")
    np.testing.assert_array_equal(np.load("units/b.npy").ravel()[own.row_in_file], own.label)
    assert len(own) == 600
