import gc
import gzip
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from reading import assert_reads

from dkm.errors import InputError
from dkm.readers import open_source
from dkm.settings import Settings

CLEAN = "id,name,x,y\n007,Zoë,1234.5,-2\n008,Al,0.25,3000\n010,Bo,7,4\n"
ROWS = [[1234.5, -2], [0.25, 3000], [7, 4]]
EXCEL = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def opened(text, name="t.csv", **settings):
        data = text if isinstance(text, bytes) else text.encode()
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return open_source(tmp_path / name, Settings(**settings), temporary=tmp_path / "scratch")

    return opened


SAME = {
    "clean": CLEAN,
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", ", "),
    "decimal commas": EXCEL,
    "thousands points": EXCEL.replace("1234", "1.234").replace("3000", "3.000"),
    "thousands spaces": EXCEL.replace("1234", "1\xa0234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"').replace("3000", '"3,000"'),
    "signs": CLEAN.replace("-2", "−2").replace(",7,", ",+７,"),
    "accounts": CLEAN.replace("-2", "($2)").replace("0.25", "25%"),
    "line break in text": CLEAN.replace("Al", '"A,\n""l"""'),
    "hash in text": CLEAN.replace("Al", "#1"),
    "blank rows": CLEAN.replace("008", "\n  \n,,,\n008") + ",,,\n\n",
    "title": "Report,,,\n,,,\n" + CLEAN,
    "comments": "# made today\n# by us\n" + CLEAN,
    "sep line": "sep=;\n" + EXCEL,
    "group names": "Who,,What,\n" + CLEAN,
    "Markdown fence": f"```csv\n{CLEAN}```\n",
    "units": CLEAN.replace("007", ",,cm,kg\n007"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "totals": CLEAN + "Total,,1241.75,3002\n",
    "capitals": CLEAN.replace("id,", "ID ,"),
}


@pytest.mark.parametrize("variant", SAME)
def test_the_same_table_saved_in_other_ways(read, variant):
    source = read(SAME[variant], id_column="id")
    assert source.feature_names == ("x", "y")
    assert_reads(source, ROWS)
    assert source.description.ids[:].tolist() == ["007", "008", "010"]


@pytest.mark.parametrize(
    ("text", "names", "rows"),
    [
        ("a;b\n1,5;2,5\n3,5;4,5\n", ("a", "b"), [[1.5, 2.5], [3.5, 4.5]]),
        ("1,5;2,5\n3,5;4,5\n", None, [[1.5, 2.5], [3.5, 4.5]]),
        ("1,2\n3,4\n", None, [[1, 2], [3, 4]]),
        ("5.1,3.5,setosa\n4.9,3,setosa\n", ("0", "1"), [[5.1, 3.5], [4.9, 3]]),
        ("0,1\n0.5,2\n3,4\n", ("0", "1"), [[0.5, 2], [3, 4]]),
        (",a,b\n0,1.5,2\n1,3,4\n", ("a", "b"), [[1.5, 2], [3, 4]]),
        (",0,1\n0,1.5,2\n1,3,4\n", ("0", "1"), [[1.5, 2], [3, 4]]),
        ('"a"\t"b"\n"p"\t1\t2\n"q"\t3\t4\n', ("a", "b"), [[1, 2], [3, 4]]),
        ("land,2019,2020\nA,1,2\nB,3,4\n", ("2019", "2020"), [[1, 2], [3, 4]]),
        ("x\n1\n2\n", ("x",), [[1], [2]]),
        ("y,0,1\n1,2,0\n3,0,4\n", ("y", "0", "1"), [[1, 2, 0], [3, 0, 4]]),
        ("t,400.5,410\n1,2,0\n3,0,4\n", ("t", "400.5", "410"), [[1, 2, 0], [3, 0, 4]]),
        ("x,y\n1,NA\n#N/A,2\n,\n3,TRUE\n", ("x", "y"), [[np.nan] * 2] * 3 + [[3, 1]]),
        ("x\n1,5\n-2\n3,25\n", ("x",), [[1.5], [-2], [3.25]]),
        ("x,y\n1,2\n", ("x", "y"), [[1, 2]]),
        ("123 456\n789 100\n", None, [[123, 456], [789, 100]]),
        ("# my data\n123,456\n789,100\n", None, [[123, 456], [789, 100]]),
        ("# x,y\n123,456\n789,100\n# end, at last\n", ("x", "y"), [[123, 456], [789, 100]]),
        ("# by us\n# x y\n123 456\n789 100\n", ("x", "y"), [[123, 456], [789, 100]]),
        ("Report,,\n1.5,2,3\n4,5,6\n", None, [[1.5, 2, 3], [4, 5, 6]]),
        ("Al,,\nBo,1.5,2\nCy,3,4\n", ("1", "2"), [[np.nan] * 2, [1.5, 2], [3, 4]]),
        ("x\n1e+16\nNA\n0,5\n", ("x",), [[1e16], [np.nan], [0.5]]),
        ("sep=;\n1;2;3\n4;5;6\n", None, [[1, 2, 3], [4, 5, 6]]),
        ("id,x\n7,1\n3,2\n5,4\nTotal,7\n", ("x",), [[1], [2], [4]]),
        ("price\n1 234\n2 345\n", ("price",), [[1234], [2345]]),
        ("unit price\n950\n2 345\n", ("unit price",), [[950], [2345]]),
        ("# of cats,Room # 2\n1,2\n3,5\n", ("# of cats", "Room # 2"), [[1, 2], [3, 5]]),
        ("#\tx\n7\t1\n8\t2\n", ("x",), [[1], [2]]),
        ("a b c\n1  3\n4 5 6\n", ("a", "b", "c"), [[1, np.nan, 3], [4, 5, 6]]),
        ("1\t\t3\n4\t5\t6\n", None, [[1, np.nan, 3], [4, 5, 6]]),
    ],
)
def test_headers(read, text, names, rows):
    source = read(text)
    assert source.feature_names == names
    assert_reads(source, rows)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace(",7,", ",seven,"), r"data row 3 \(line 4\) of column 'x' is 'seven'"),
        (CLEAN.replace("1234.5", "#DIV/0!"), r"data row 1 \(line 2\) of column 'x'"),
        ("x,y\ncm,kg\n1,2\n3,4\n", "'cm'"),
        (CLEAN.replace("0.25", '"0,25"'), "'0,25', which is not a number like the rest"),
        (CLEAN + "011,Cy,1,2,3\n", r"5 field\(s\) where the others have 4: '011,Cy"),
        (CLEAN + "011,Cy,1", r"3 field\(s\) where the others have 4"),
        ("a;b\n1.234;1\n950;2\n", "decimal mark from a thousands separator"),
        ("5.1,?,1.4\n4.9,3,1.3\n5.4,3.2,1.7\n", r"data row 1 .* is '\?', which is not a number"),
        ("<0.5,57\n12,50\n17,64\n", "data row 1 .* is '<0.5'"),
        ("0,1\n5,7\n6,2\n", "could be a header or data"),
        ("x,y\n" + "1,2\n" * 12 + "12,24\n", "is the sum of the rows above"),
        ("x,x\n1,2\n", "more than one column called 'x'"),
        ("a,b\nc,d\n", "no column of numbers"),
        ("x\n123,456\n789,100\n", "decimal mark from a thousands separator"),
        ("0,1,2\n3,4,5\n6,7,8\n", "could be a header or data"),
        ("1900,2000\n2500,700\n", "could be a header or data"),
        ("123 456\n123 456 789\n123 456\n", r"3 field\(s\) where the others have 2"),
        ("#DIV/0!,2\n1.5,3\n2.5,4\n", "column '0' is '#DIV/0!'"),
        ("a,b\n", "a header and no rows"),
        ("\n", "is empty"),
        ("x,y\n1,<0.1\n2,<0.1\n3,-\n4,5\n", "column 'y' is '<0.1'"),
        ("x,y\n1,2.5\n2,low\n3,low\n4,low\n", "column 'y' is 'low'"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_refusals(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@given(st.lists(st.floats(allow_nan=False), min_size=1, max_size=8), st.sampled_from(",;"))
def test_every_bit_of_a_number_is_kept(read, values, separator):
    text = "name,x\n" + "".join(f"a,{value!r}\n" for value in values)
    source = read(text if separator == "," else text.replace(",", ";").replace(".", ","))
    assert_reads(source, np.array(values)[:, None])


def test_compressed_files_and_other_suffixes(read, tmp_path):
    assert_reads(read(CLEAN.replace(",", "\t"), "t.TSV.gz", columns=("x", "y")), ROWS)
    assert_reads(read("1.5 2\n3 4\n", "t.txt"), [[1.5, 2], [3, 4]])
    path = tmp_path / "t.TSV.gz"
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(InputError, match="damaged"):
        open_source(path)


def test_an_id_left_among_the_features_is_flagged(read):
    text = "id,x\n" + "".join(f"{n},{n % 3}\n" for n in range(20))
    assert "Feature 'id' is unique and counts up" in read(text, columns=("id", "x")).notes()[0]
    assert "Feature 'n' is unique and counts up" in read(text.replace("id", "n")).notes()[0]


def test_dates_saved_as_numbers_are_flagged(read):
    assert "'day' could be a spreadsheet's dates" in read("day,x\n45300,1\n45292,2\n").notes()[0]


def test_numbers_with_units_are_not_left_out_in_silence(read):
    source = read("site,x,rain,area,blank\nA1,1,3.5 mm,20m²,\nB2,2,,7m²,\n")
    assert source.feature_names == ("x",)
    assert [note.split("'")[1] for note in source.notes() if "units" in note] == ["rain", "area"]


LONG = "id,x,late\n" + "".join(f"r{n},{n % 7}.5,\n" for n in range(200_000))


def test_a_long_file_is_spilled_and_cleaned_up(read, tmp_path):
    source = read(LONG, id_column="id", memory=2**20)
    (tmp_path / "t.csv").unlink()
    assert_reads(source, np.arange(200_000)[:, None] % 7 + 0.5)
    assert source.description.ids[199_998:].tolist() == ["r199998", "r199999"]
    assert list((tmp_path / "scratch").iterdir())
    del source
    gc.collect()
    assert not list((tmp_path / "scratch").iterdir())


def test_what_appears_far_down_a_file(read):
    assert read(LONG + "z,1,2.5\n").feature_names == ("x", "late")
    with pytest.raises(InputError, match=r"data row 200001 \(line 200002\) of column 'x'"):
        read(LONG + "z,one,\n")
    with pytest.raises(InputError, match="not UTF-8"):
        read((LONG + "é,1,\n").encode("latin-1"))
    assert read(LONG + "z" * 3_000_000 + ",1,\n").n_rows == 200_001


def test_the_spill_of_a_killed_process_is_removed_by_the_next(read, tmp_path):
    read(LONG)
    script = (
        "import os, sys; from dkm.settings import Settings; from dkm.readers import *;"
        "s = open_source('t.csv', Settings(memory=2**20), temporary='scratch');"
        "os._exit(int('pandas' in sys.modules))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    (abandoned,) = (tmp_path / "scratch").iterdir()
    read(LONG, memory=2**20)
    assert not abandoned.exists()


@pytest.mark.parametrize(
    "text",
    [
        "  1.5   20  3\n-10.25   2 30\n",
        " 1 22\n11  2\n",
        "1\t2\n3\t\t4\n5\t6\n",
        "1\t\t2\n3\t\t4\n",
        "1 \t2\n3 4\n5\t6 \n",
        "# a b c\n1 2\n#3 4\n5 6 # checked\n\n  # the end\n7 8#x\n",
        "1\n# a note\n2\n",
        "1 2\r\n# a note\r\n3  4\r\n",
    ],
)
@pytest.mark.parametrize("above", [0, 20_000])
def test_what_loadtxt_reads(read, tmp_path, text, above):
    width = np.loadtxt(text.splitlines(), ndmin=2).shape[1]
    line = ("\t" if text.startswith("1\t") else " ").join(["5"] * width)
    source = read(f"{line}\n" * above + text, "t.txt")
    assert_reads(source, np.loadtxt(tmp_path / "t.txt", ndmin=2))


@pytest.mark.parametrize("comment", ["#2,3", "#\t2\t3"])
def test_a_comment_that_could_be_cells_of_csv(read, comment):
    assert_reads(read(f"5\t2\n{comment}\n3\t4\n", name="t.txt"), [[5, 2], [3, 4]])


def test_aligned_columns_with_names_and_text(read):
    source = read(
        'name      x    y\n"A  b"  1.5   20\nC        10    3\n', "t.txt", id_column="name"
    )
    assert_reads(source, [[1.5, 20], [10, 3]])
    assert source.description.ids[:].tolist() == ["A  b", "C"]


@pytest.mark.parametrize(
    ("separator", "cells", "expected"),
    [
        (";", ["1,250", "7"], [1.25, 7]),
        (";", ["1,250", "2.5"], [1250, 2.5]),
        (";", ["1.250", "2,5"], [1250, 2.5]),
        (";", ["1.250", "7"], None),
        ("\t", ["1,250", "7"], None),
        ("\t", ["1,250", "2,5"], [1.25, 2.5]),
        (",", ['"1,250"', '"2,5"'], [1.25, 2.5]),
    ],
)
@pytest.mark.parametrize("places", [(0, 1), (0, -1), (-1, 0), (-2, -1)])
def test_a_cell_means_the_same_wherever_it_stands(read, separator, cells, expected, places):
    lines = [f"{'a' * 100}{separator}3{separator}4"] * 12_000  # more than one block
    lines[places[0]] = f"a{separator}{cells[0]}{separator}4"
    lines[places[1]] = f"a{separator}3{separator}{cells[1]}"
    text = "\n".join([separator.join("nxy"), *lines])
    if expected is None:
        with pytest.raises(InputError, match=r"column 'x' is '1.250', and nothing in the file"):
            read(text)
        return
    rows = read(text).read((slice(0, len(lines)),)).rows
    assert [rows[places[0], 0], rows[places[1], 1]] == expected


def test_a_first_row_that_rises(read):
    values = np.random.default_rng(0).normal(size=(9, 12))
    values[0].sort()
    text = pd.DataFrame(values).to_csv(header=False, index=False)
    assert_reads(source := read(text), values)
    assert "read as data" in source.notes()[0]
    wavelengths = ",".join(str(400.5 + n) for n in range(12))
    assert_reads(source := read(wavelengths + text[text.index("\n") :]), values[1:])
    assert "read as a header" in source.notes()[0]


def test_a_model_finds_a_name_that_begins_a_comment(tmp_path):
    (tmp_path / "t.csv").write_text("# x,y\n1,2\n")
    assert_reads(open_source(tmp_path / "t.csv", features=("y", "# x")), [[2, 1]])


@st.composite
def tables(draw, gaps):
    """Up to 14 columns. A first row of 0, 1, 2 is left out: it is how pandas numbers columns."""
    fractions = st.floats(allow_nan=gaps, allow_infinity=False)
    kinds = [st.integers(100, 999), st.integers(-(10**9), 10**9), fractions]
    kinds += [st.integers(1, 10**6).map(lambda n: n / 1000)]
    kind = draw(st.integers(0, 3))
    shape = draw(st.integers(1, 6)), draw(st.sampled_from([1, 2, 3, 14]))
    dtype = np.int64 if kind < 2 else np.float64
    values = draw(arrays(dtype, shape, elements=kinds[kind], fill=st.nothing()))
    assume(values[0].tolist() != list(range(shape[1])) and not np.isnan(values).all(axis=0).any())
    return values


def assert_same_or_ambiguous(path, values, doubts):
    try:
        source = open_source(path)
    except InputError as error:
        assert re.search(f"could be a header or data{doubts}", str(error))
    else:
        assert_reads(source, values)


@given(
    tables(gaps=False),
    st.sampled_from([" ", ",", "\t", ";", ", ", "  "]),
    st.sampled_from(["", "data", "made by us, today", "two\nlines"]),
    st.sampled_from(["%s", "%.18e", "%30s"]),
    st.sampled_from(["t.csv", "t.txt"]),
)
def test_what_savetxt_writes_comes_back(tmp_path, values, delimiter, comment, style, name):
    np.savetxt(tmp_path / name, values, style, delimiter, header=comment, footer=comment)
    assert_same_or_ambiguous(tmp_path / name, values, "")


@given(
    tables(gaps=True),
    st.sampled_from([(",", "."), (";", "."), (";", ","), ("\t", "."), ("\t", ","), (" ", ".")]),
    st.sampled_from(["names", "positions", "index", "text"]),
    st.sampled_from(["", "NA"]),
)
def test_what_pandas_writes_comes_back(tmp_path, values, marks, kind, gap):
    frame = pd.DataFrame(values).add_prefix("" if kind == "positions" else "c")
    if kind == "text":
        frame["name"] = 'Zoë "#1", or; not'
    path = tmp_path / "t.txt"
    frame.to_csv(path, sep=marks[0], decimal=marks[1], na_rep=gap, index=kind == "index")
    assert_same_or_ambiguous(path, values, "|decimal mark from a thousands separator")
