"""Config files, and the examples in configs/."""

import json
import shutil

import numpy as np
import pytest
import zarr
from shell_tools import AWKWARD, REPOSITORY, run

from dkm.cli import main
from dkm.cli.arguments import parse_arguments
from dkm.cli.config import load_config
from dkm.errors import InputError
from dkm.runtime.cluster_spec import ClusterSpec

EXAMPLES = sorted((REPOSITORY / "configs").glob("*.toml"))
SLURM = '[cluster]\ntype = "slurm"\nthreads = 1\nmemory = "1GB"\n'


@pytest.fixture
def folder(tmp_path):
    (tmp_path / AWKWARD).mkdir()
    return tmp_path / AWKWARD


@pytest.fixture
def config(folder):
    def write(text):
        (folder / "job.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return str(folder / "job.toml")

    return write


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.stem)
def test_every_example_is_a_whole_valid_job_with_its_commented_keys_too(file, config):
    command = "sweep" if "dkm sweep" in file.read_text() else "fit"
    assert parse_arguments([command, "--config", str(file)]).job().ks
    lines = file.read_text().splitlines()
    uncommented = [
        line[2:] if line[:2] == "# " and line.split()[2:3] == ["="] else line for line in lines
    ]
    assert load_config(config("\n".join(uncommented))).keys() == load_config(str(file)).keys()


def test_the_laptop_example_runs_as_it_stands_and_a_second_run_changes_nothing(folder, capsys):
    shutil.copytree(
        EXAMPLES[0].parent, folder / "configs", ignore=shutil.ignore_patterns("results")
    )
    command = ["fit", "--config", str(folder / "configs" / "laptop.toml"), "--json"]
    results = folder / "configs" / "results"
    assert main(command) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["k"], summary["n_rows"], summary["n_features"]) == (4, 160, 4)
    times = {file: file.stat().st_mtime_ns for file in results.rglob("*")}
    assert {file.suffix for file in results.iterdir()} == {".zarr", ".csv", ".html"}
    assert main(command) == 0
    assert {file: file.stat().st_mtime_ns for file in results.rglob("*")} == times


def test_paths_start_from_the_files_folder(config, folder, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    config(
        'input = "../in.zarr/X"\noutput = "s3://bucket/out.zarr"\ntable = "~/labels.csv"\n'
        'init = "start.npy"\nweights = "w.zarr/w"\n[cluster]\n'
    )
    assert load_config(f"{AWKWARD}/job.toml") == {
        "input": f"{folder}/../in.zarr/X",
        "output": "s3://bucket/out.zarr",
        "table": f"{tmp_path}/labels.csv",
        "init": f"{folder}/start.npy",
        "weights": f"{folder}/w.zarr/w",
        "cluster": ClusterSpec(directory=str(folder)),
    }


def test_names_of_seedings_and_columns_are_not_paths(config, folder):
    (folder / "forgy").mkdir()
    assert load_config(config('init = "forgy"\nweights = "count"')) == {
        "init": "forgy",
        "weights": "count",
    }


def test_flags_win(config):
    file = config(f'input = "a"\noutput = "b"\nk = 3\nn-init = 4\ntol = 0.5\n{SLURM}')
    request = parse_arguments(
        ["fit", "--config", file, "c", "-k", "5", "--tol=0", "--scheduler=x:1"]
    )
    job = request.job()
    assert (job.input, job.ks, job.settings.n_init, job.settings.tol) == ("c", (5,), 4, 0)
    assert "cluster" not in request.values


def test_predict_takes_the_file_of_a_sweep_with_a_report(config):
    file = config('input = "a"\nk = "2:10"\nkeep = ["text"]\nreport = "r.html"\n')
    words = ["predict", "--config", file, "model.zarr", "-o", "labels.zarr"]
    job = parse_arguments(words).job()
    assert (job.ks, job.options.keep) == ((), None)
    job = parse_arguments([*words, "-k", "4", "--table", "t.csv"]).job()
    assert (job.ks, job.options.keep) == ((4,), ("text",))


def test_a_file_saved_by_notepad_reads_the_same(config):
    text = 'k = 3\ncolumns = ["größe"]\n'
    clean = load_config(config(text))
    assert load_config(config(text.replace("\n", "\r\n").encode("utf-8-sig"))) == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_iter = 5", "unknown key 'max_iter'. Did you mean 'max-iter'?"),
        ("n_clusters = 5", "Did you mean 'k'?"),
        ("workers = 5", "It belongs in the [cluster] table"),
        ("[cluster]\nk = 5", "unknown key 'cluster.k'. It belongs above the [cluster] line"),
        ("[cluster]\nworker = 5", "Did you mean 'workers'?"),
        ("[clustre]", "Did you mean 'cluster'?"),
        ("[method]\nseed = 1", "The only table is [cluster]"),
        ('cluster = "slurm"', "cluster must be a table"),
        ('max-iter = "5"', "max-iter must be a whole number"),
        ("k = true", "k must be a whole number"),
        ("k = 2.5", "k must be a whole number"),
        ('overwrite = "no"', "overwrite must be true or false"),
        ("input = 7", "input must be text"),
        ('metric = "cosin"', "Did you mean 'cosine'?"),
        ('init = "kmeans++"', "Did you mean 'k-means++'?"),
        ("k = 2:10", "not valid TOML"),
        ("k = 2".encode("utf-16"), "not valid TOML"),
        ('scheduler = "x:1"\n[cluster]', "give only one"),
        ('[cluster]\ntype = "slrum"', "Did you mean 'slurm'?"),
        ('[cluster]\ntype = "pbs"', "cluster.threads (per worker) is needed"),
        ('[cluster]\nqueue = "long"', "cluster.queue is for a batch system"),
        ("[cluster]\nworkers = 0", "cluster.workers must be a whole number"),
        ("[cluster]\nworkers = 4\nmax-workers = 2", "below cluster.workers"),
        ("[cluster]\nmemory = 8", "cluster.memory is 8 bytes"),
        ('[cluster]\nwait = "soon"', "cluster.wait must be a time"),
        (SLURM + "walltime = 04:00:00", "cluster.walltime must be text"),
        (SLURM + 'queue = "a\\ntouch pwned"', "cluster.queue may hold only"),
        (SLURM + 'directives = "--exclusive"', "cluster.directives must be a list"),
    ],
)
def test_a_mistake_is_named_with_its_file(config, text, message):
    with pytest.raises(InputError, match=r"job\.toml") as error:
        load_config(config(text))
    assert message in str(error.value)


def test_a_missing_file_is_bad_input(folder, capsys):
    assert main(["fit", "--config", str(folder / "absent.toml")]) == 2
    assert "absent.toml: No such file" in capsys.readouterr().err


@pytest.fixture
def job(folder):
    zarr.create_array(folder / "rows.zarr", data=np.ones((5000, 3)), chunks=(1000, 3))
    return 'input = "rows.zarr"\noutput = "out/result.zarr"\nk = 4\n'


def test_a_dry_run_prints_the_plan_and_starts_and_writes_nothing(config, job, folder, capsys):
    file = config(f'{job}memory = "200MB"\n{SLURM}workers = 5\n')
    assert main(["fit", "--config", file, "--dry-run", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["n_rows"], plan["n_features"], plan["data_bytes"]) == (5000, 3, 120_000)
    assert (plan["workers"], plan["threads"], plan["memory"]) == (5, 1, 200_000_000)
    assert main(["fit", "--config", file, "--dry-run"]) == 0
    text = capsys.readouterr().out
    assert all(word in text for word in ("5,000", "Features", "Partitions", "190.73 MiB", "slurm"))
    assert {path.name for path in folder.iterdir()} == {"rows.zarr", "job.toml"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-k", "5001"], "k=5001 is more than"),
        (["--memory", "1kB"], "memory"),
        (["absent.npy"], "absent.npy"),
    ],
)
def test_a_dry_run_refuses_what_the_job_would(config, job, capsys, flags, cause):
    assert main(["fit", "--config", config(job), "--dry-run", *flags]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_bad_rows_found_by_a_local_cluster_give_one_message(config, job, folder):
    zarr.open_array(folder / "rows.zarr", mode="r+")[4000, 1] = np.inf
    log = run("dkm", "fit", "--config", config(f"{job}[cluster]\nworkers = 1"), status=2).stderr
    assert log.count("4000") + log.count("4,000") == 1
    assert "Traceback" not in log
