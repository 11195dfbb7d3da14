"""The Zarr arrays that dkm writes. Every chunk is stored, and has a checksum."""

from typing import Any

import google_crc32c
import numcodecs
import numpy as np
import zarr
from zarr.buffer import cpu
from zarr.codecs import BloscCodec, Crc32cCodec, ZstdCodec
from zarr.core.sync import sync

from dkm.boxes import Box, extent, pieces, regular_starts, whole, within

# Shuffled, the bytes that all labels or values share lie in runs, which even LZ4 finds.
_BLOSC: dict[str, Any] = {"cname": "lz4", "clevel": 5}


def create_array(
    group: zarr.Group, name: str, shape: tuple[int, ...], dtype: Any, **options: Any
) -> zarr.Array:
    """`options` are those of Zarr's `create_array`."""
    is_text = np.dtype(dtype).kind in "OSTU"
    compressor = ZstdCodec() if is_text else BloscCodec(**_BLOSC, shuffle="shuffle")
    return group.create_array(
        name,
        shape=shape,
        dtype=str if is_text else dtype,
        compressors=(compressor, Crc32cCodec()),
        config={"write_empty_chunks": True},  # so that an absent chunk is a lost one
        **options,
    )


def write_chunks(array: zarr.Array, box: Box, values: np.ndarray) -> None:
    """Write a box of whole chunks to an array of numbers from `create_array`.

    This takes half the time of `array[box] = values`, which copies each chunk several times, and
    does so on one thread for all callers.
    """
    values = values.reshape(extent(box))
    for position, part in pieces(box, regular_starts(array.shape, array.chunks)):
        chunk = values[within(part, box)]
        if chunk.shape != array.chunks:  # a chunk at the edge is stored at its full size
            padded = np.full(array.chunks, array.fill_value, array.dtype)
            padded[whole(chunk.shape)] = chunk
            chunk = padded
        encoded = _encode(np.ascontiguousarray(chunk, array.dtype))
        place = array.store_path / array.metadata.encode_chunk_key(position)
        sync(place.set(cpu.Buffer.from_bytes(encoded)))


def _encode(chunk: np.ndarray) -> bytes:
    body = numcodecs.Blosc(**_BLOSC, shuffle=numcodecs.Blosc.SHUFFLE).encode(chunk)
    return body + google_crc32c.value(body).to_bytes(4, "little")


def get_array(group: zarr.Group, name: str) -> zarr.Array:
    array = group[name]
    if not isinstance(array, zarr.Array):
        raise KeyError(name)
    return array


def read_array(group: zarr.Group, name: str) -> np.ndarray:
    array = get_array(group, name)
    # Zarr would read a lost chunk as fill values.
    keys = map(array.metadata.encode_chunk_key, np.ndindex(array.cdata_shape))
    if array.size and not all(sync((array.store_path / key).exists()) for key in keys):
        raise ValueError(f"part of {array.path} is missing")
    return np.asarray(array[...])
