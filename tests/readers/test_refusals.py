"""What dkm does not read is refused by its right name."""

import gzip
import pickle
import sqlite3
import zipfile
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.orc
import pytest

from dkm.errors import InputError
from dkm.readers import open_source

X = np.ones((4, 2))


def sqlite(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("create table t (x real)")


def zipped(member):
    def write(path):
        with zipfile.ZipFile(path, "w") as file:
            file.writestr(member, "")

    return write


def saved(save):
    def write(path):
        with path.open("wb") as file:
            save(file, X)

    return write


def raw(content):
    return lambda path: path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.xlsx", zipped("xl/workbook.xml"), "a spreadsheet.*Save it as CSV"),
        ("a.pt", zipped("a/data.pkl"), "a PyTorch file"),
        ("a.bin", zipped("a/data.pkl"), "a PyTorch file"),
        ("a.safetensors", raw(b""), "a safetensors file"),
        ("a", raw(b'\x50\0\0\0\0\0\0\0{"x"'), "a safetensors file"),
        ("a.dat", raw(pickle.dumps(X)), "a pickle"),
        ("a.pkl.gz", raw(gzip.compress(pickle.dumps(X))), "a pickle"),
        ("a.npz", saved(np.savez), "a NumPy archive"),
        ("a.db", sqlite, "an SQLite database.*Export it to Parquet"),
        ("part-0", lambda path: pyarrow.orc.write_table(pa.table({"x": [1]}), path), "an ORC"),
        ("a.AVRO", raw(b"Obj\1"), "an Avro table"),
        ("a.bak", saved(np.save), r"a NumPy file. End its name in \.npy"),
        ("a.npy.gz", raw(gzip.compress(b"")), "a compressed file. Unpack it"),
        ("a.xyz", raw(b"?"), "not of a kind that dkm reads"),
    ],
)
def test_files(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(InputError, match=f"{name} is {message}"):
        open_source(tmp_path / name)


@pytest.mark.parametrize("note", ["config.json", "ids.csv"])
def test_a_note_beside_unread_arrays_is_not_taken_for_the_data(tmp_path, note):
    (tmp_path / "a.safetensors").touch()
    (tmp_path / note).write_text('{"size": 1}' if "json" in note else "size\n1\n")
    with pytest.raises(InputError, match="is a safetensors file"):
        open_source(tmp_path)


def test_a_lance_table(tmp_path):
    for folder in ("_versions", "data"):
        (tmp_path / folder).mkdir()
    (tmp_path / "data/0.lance").write_bytes(b"LANC")
    with pytest.raises(InputError, match="is a Lance table"):
        open_source(tmp_path)


def test_an_array_on_a_gpu():
    held = type("ndarray", (), {"__module__": "cupy"})()
    with pytest.raises(InputError, match=r"CuPy array, on a GPU. Pass its \.get"):
        open_source(held)
