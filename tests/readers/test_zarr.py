import json
import shutil

import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from reading import assert_reads, read_all
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, TransposeCodec, ZstdCodec

from dkm.errors import InputError
from dkm.readers import open_source
from dkm.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")

X = np.random.default_rng(0).normal(size=(50, 6)).astype(np.float32)
LAYOUTS = {
    "zstd": {},
    "raw": {"compressors": None},
    "blosc": {"compressors": BloscCodec()},
    "gzip": {"compressors": GzipCodec()},
    "checksum": {"compressors": (ZstdCodec(), Crc32cCodec())},
    "big-endian": {"serializer": BytesCodec(endian="big")},
    "transposed": {"filters": TransposeCodec(order=(1, 0))},
    "sharded": {"shards": (20, 6)},
    "raw shards": {"shards": (20, 6), "compressors": None},
    "index first": {"shards": {"shape": (20, 6), "index_location": "start"}},
    "other codec": {"compressors": {"name": "numcodecs.lzma", "configuration": {}}},
    "other shards": {
        "shards": (20, 6),
        "compressors": {"name": "numcodecs.bz2", "configuration": {}},
    },
    "v2": {"zarr_format": 2, "compressors": numcodecs.Blosc()},
    "v2 fortran": {"zarr_format": 2, "order": "F", "compressors": numcodecs.Zlib()},
    "v2 filtered": {"zarr_format": 2, "filters": numcodecs.Shuffle(4)},
}


def stored_objects(path):
    return sorted(p for p in path.rglob("[0-9]*") if p.is_file())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("chunks", [(10, 6), (4, 3)])
def test_layouts(tmp_path, layout, chunks):
    zarr.create_array(tmp_path / "x.zarr", data=X, chunks=chunks, **LAYOUTS[layout])
    source = open_source(tmp_path / "x.zarr")
    assert source.chunks[0][0] == chunks[0]
    assert source.notes() == []
    assert_reads(source, X)
    assert_reads(open_source(shutil.make_archive(tmp_path / "x", "zip", tmp_path / "x.zarr")), X)


@settings(max_examples=40)
@given(st.data())
def test_cubes_read_as_zarr_reads_them(data):
    shape = data.draw(st.lists(st.integers(1, 7), min_size=2, max_size=4))
    chunks = [data.draw(st.integers(1, 8)) for _ in shape]
    axis = data.draw(st.integers(0, len(shape) - 1))
    columns = data.draw(st.lists(st.integers(0, shape[axis] - 1), min_size=1, unique=True))
    array = zarr.create_array(
        {},
        shape=shape,
        dtype=data.draw(st.sampled_from(["f2", "i4", "u1", "bool"])),
        chunks=chunks,
        shards=data.draw(st.sampled_from([None, [2 * size for size in chunks]])),
        filters=TransposeCodec(order=data.draw(st.permutations(range(len(shape))))),
        fill_value=1,
    )
    array[1:] = np.random.default_rng(0).integers(0, 100, shape)[1:].astype(array.dtype)
    source = open_source(array, Settings(feature_dim=axis, columns=tuple(map(str, columns))))
    np.testing.assert_array_equal(
        read_all(source)[0], np.moveaxis(array[:], axis, -1)[..., columns].reshape(-1, len(columns))
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kept", [0, 0.5])
def test_an_object_cut_short_is_named(tmp_path, layout, kept):
    zarr.create_array(tmp_path, data=X, chunks=(10, 6), **LAYOUTS[layout])
    victim = stored_objects(tmp_path)[1]
    victim.write_bytes(victim.read_bytes()[: int(victim.stat().st_size * kept)])
    with pytest.raises(
        InputError, match=f"{victim.relative_to(tmp_path)} of {tmp_path} is damaged"
    ):
        read_all(open_source(tmp_path))


def test_a_flipped_bit_fails_the_checksum(tmp_path):
    zarr.create_array(tmp_path, data=X, chunks=(10, 6), **LAYOUTS["checksum"])
    data = bytearray((tmp_path / "c/2/0").read_bytes())
    data[50] ^= 1
    (tmp_path / "c/2/0").write_bytes(data)
    with pytest.raises(InputError, match=r"c/2/0 .* checksum"):
        read_all(open_source(tmp_path))


@pytest.mark.parametrize(
    ("layout", "codec"), [("zstd", numcodecs.Zstd), ("blosc", numcodecs.Blosc)]
)
@pytest.mark.parametrize("rows", [9, 11])
def test_a_sound_chunk_of_the_wrong_size_is_damage(tmp_path, layout, codec, rows):
    zarr.create_array(tmp_path, data=X, chunks=(10, 6), **LAYOUTS[layout])
    (tmp_path / "c/2/0").write_bytes(codec().encode(X[:rows]))
    with pytest.raises(InputError, match=r"c/2/0 .* damaged"):
        read_all(open_source(tmp_path))


@pytest.mark.parametrize(("layout", "note"), [("v2", "1 of the 5 chunks"), ("sharded", "3 shards")])
def test_absent_chunks_are_filled_and_counted(tmp_path, layout, note):
    array = zarr.create_array(tmp_path, data=X, chunks=(10, 6), fill_value=7, **LAYOUTS[layout])
    stored_objects(tmp_path)[1].unlink()
    source = open_source(tmp_path)
    assert_reads(source, array[:])
    assert note in source.notes()[0]


@pytest.mark.parametrize("layout", ["zstd", "sharded", "other codec"])
def test_a_store_that_a_worker_cannot_see_is_not_read_as_fill(tmp_path, layout):
    zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(10, 6), **LAYOUTS[layout])
    source = open_source(tmp_path / "x.zarr")
    shutil.rmtree(tmp_path / "x.zarr")
    with pytest.raises(InputError, match="Every worker must be able to read it"):
        read_all(source)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_paths_inside_a_group(tmp_path, zarr_format):
    group = zarr.open_group(tmp_path / "g.zarr", mode="w", zarr_format=zarr_format)
    group.create_array("runs/x", data=X)
    group.create_array("runs/mass", data=np.arange(50))
    assert_reads(
        open_source(tmp_path / "g.zarr/runs/x", Settings(weights="mass")), X, np.arange(50)
    )
    assert_reads(open_source(group["runs/x"]), X)
    zipped = shutil.make_archive(tmp_path / "g.zarr", "zip", tmp_path, "g.zarr")
    assert_reads(open_source(f"{zipped}/runs/x"), X)
    with pytest.raises(InputError, match=r"is a group.*'mass', 'x'"):
        open_source(tmp_path / "g.zarr/runs")
    for missing in (tmp_path / "g.zarr/runs/y", f"{zipped}/runs/y"):
        with pytest.raises(InputError, match="does not exist"):
            open_source(missing)


def test_stores_that_are_not_arrays_of_numbers(tmp_path):
    with pytest.raises(InputError, match="empty folder"):
        open_source(tmp_path)
    (tmp_path / "zarr.json").write_text("{")
    with pytest.raises(InputError, match="Cannot read the Zarr metadata"):
        open_source(tmp_path)
    with pytest.raises(InputError, match="holds text"):
        open_source(zarr.create_array({}, shape=(2, 2), dtype=str))


def test_a_rectilinear_grid_is_named_as_the_cause(tmp_path):
    zarr.create_array(tmp_path / "x.zarr", shape=(10, 2), dtype="f8")
    file = tmp_path / "x.zarr/zarr.json"
    shapes = {"kind": "inline", "chunk_shapes": [[3, 7], [2]]}
    grid = {"name": "rectilinear", "configuration": shapes}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"chunk_grid": grid}))
    for enabled in (False, True):  # later versions of Zarr open it on request
        with (
            zarr.config.set({"array.rectilinear_chunks": enabled}),
            pytest.raises(InputError, match=r"(?i)rectilinear"),
        ):
            open_source(tmp_path / "x.zarr")
