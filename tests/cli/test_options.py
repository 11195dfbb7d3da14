import subprocess
import sys

import numpy as np
import pytest

from dkm import values
from dkm.cli.arguments import COMMANDS, parse_arguments
from dkm.errors import InputError
from dkm.settings import OPTIONS, Settings, checked

FIT = ["fit", "in.zarr", "-k", "3", "-o", "out.zarr"]


@pytest.mark.parametrize(
    ("words", "name", "expected"),
    [
        ("--memory 2GB", "memory", 2 * 10**9),
        ("--memory 1.5GiB", "memory", 3 * 2**29),
        ("--sample 1000", "sample", 1000),
        ("--sample 1e5", "sample", 100_000),
        ("--sample 0.25", "sample", 0.25),
        ("--sample 10%", "sample", 0.1),
        ("--sample 1.0", "sample", 1.0),
        ("--tol 0", "tol", 0.0),
        ("--nodata -3.4e38", "nodata", -3.4e38),
        ("--nodata -9223372036854775807", "nodata", -(2**63) + 1),
        ("--nodata none", "nodata", "none"),
        ("--feature-dim -1", "feature_dim", -1),
        ("--feature-dim band", "feature_dim", "band"),
        ("--columns a,b", "columns", ("a", "b")),
        ('--columns "a,b",2020', "columns", ("a,b", "2020")),
        ("--id-column 007", "id_column", "007"),
        ("--init k-means||", "init", "k-means||"),
    ],
)
def test_typed_values(words, name, expected):
    value = getattr(parse_arguments([*FIT, *words.split()]).job().settings, name)
    assert value == expected and type(value) is type(expected)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-k 0", "-k must be a whole number"),
        ("-k 2:10", "-k must be a whole number"),
        ("--memory GB", "--memory must be a size"),
        ("--memory 2XB", "--memory must be a size"),
        ("--memory -1GB", "--memory must be a size"),
        ("--sample 2.5", "--sample must be a count"),
        ("--sample 0", "--sample must be a count"),
        ("--sample 200%", "--sample must be a count"),
        ("--tol nan", "--tol must be 0 or more"),
        ("--seed -1", "--seed must be a whole number from 0"),
        ("--n-init 1.5", "--n-init must be a whole number"),
        ("--metric cosin", "Did you mean 'cosine'"),
        ("--columns a,a", "'a' more than once"),
        ("--exclude a --exclude b", "Join the names with commas"),
        ("--max_iter 5", "Did you mean '--max-iter'"),
        ("--metric manhattan --algorithm macqueen", "median cannot be updated"),
    ],
)
def test_bad_values_name_their_option(words, message):
    with pytest.raises(InputError, match=message):
        k = [] if words.startswith("-k") else ["-k", "3"]
        parse_arguments(["fit", "in.zarr", "-o", "out.zarr", *k, *words.split()]).job()


@pytest.mark.parametrize(
    "given",
    [
        {"n_init": True},
        {"max_iter": "300"},
        {"algorithm": None},
        {"scale": True},
        {"init": [1.0, 2.0]},
        {"init": [[np.nan]]},
        {"init": [["a"]]},
        {"columns": [0.5, 1]},
        {"exclude": True},
    ],
)
def test_python_values_are_checked_too(given):
    with pytest.raises(InputError, match=f"^{next(iter(given))} must"):
        Settings(**given)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("2:5", (2, 3, 4, 5)), ("2:10:4", (2, 6, 10)), ("16,4,8,4", (4, 8, 16)), ("7", (7,))],
)
def test_ranges_of_k(text, expected):
    assert checked(values.Counts(), text, "k") == expected


@pytest.mark.parametrize("text", ["5:2", "2:", "0:4", "2-10", "2:10:0", "1:99999999999", ""])
def test_bad_ranges_of_k(text):
    with pytest.raises(InputError, match=r"^k must"):
        checked(values.Counts(), text, "k")


def test_python_takes_the_command_lines_text():
    settings = Settings(sample="10%", nodata="-9999", memory="2GB", columns="a,b")
    assert settings == Settings(sample=0.1, nodata=-9999, memory=2 * 10**9, columns=["a", "b"])


def test_positions_and_bands_may_be_numbers():
    assert Settings(columns=np.arange(2), exclude=1) == Settings(columns="0,1", exclude="1")


def test_arguments_may_come_in_any_order():
    request = parse_arguments(["predict", "model.zarr", "-o", "out.zarr", "in.csv"])
    assert (request.values["result"], request.job().input) == ("model.zarr", "in.csv")


def test_missing_arguments_are_named():
    with pytest.raises(InputError, match=r"needs -k K, -o RESULT\.zarr"):
        parse_arguments(["fit", "in.zarr"])


def test_flags_beat_the_config_file(tmp_path):
    config = tmp_path / "job.toml"
    config.write_text('input="in.zarr"\noutput="out.zarr"\nk=4\nseed=5\ntol=0.5\n[cluster]\n')
    job = parse_arguments(["fit", "--config", str(config), "--seed=0", "--scheduler=here:1"]).job()
    assert (job.input, job.ks) == (str(tmp_path / "in.zarr"), (4,))
    assert (job.settings.seed, job.settings.tol, job.cluster) == (0, 0.5, None)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_every_option(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        parse_arguments([command, "--help"])
    text = capsys.readouterr().out
    assert all(f"--{OPTIONS[name].key}" in text for name in COMMANDS[command].options)
    assert all(option.count("(default:") < 2 for option in text.split("\n  -"))


def loaded_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "dkm", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_convert_loads_no_compiler(tmp_path):
    np.save(tmp_path / "rows", np.eye(3))
    loaded = loaded_by("convert", tmp_path / "rows.npy", "-o", tmp_path / "rows.zarr")
    assert "zarr" in loaded
    assert "numba" not in loaded


def test_help_loads_no_heavy_library():
    loaded = loaded_by("--help")
    assert "dkm.settings" in loaded
    assert not loaded & {"numpy", "dask", "zarr", "numba", "sklearn"}
