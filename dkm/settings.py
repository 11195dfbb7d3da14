"""The settings of a job, declared once for Python, the command line and config files.

This module loads no heavy library, so that `dkm --help` is instant.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any

from dkm import values
from dkm.errors import InputError, RunError

ALGORITHMS = ("lloyd", "macqueen", "hartigan-wong")
SEEDINGS = ("auto", "forgy", "random-partition", "k-means++", "k-means||")
METRICS = ("euclidean", "cosine", "correlation", "manhattan")
SCALINGS = ("center", "standardize")
FILLINGS = ("interpolate", "mean")

DEFAULT_TOL = 1e-5
LARGE_K = 2000  # from which the default start may go in levels

METHOD, DATA, RUNNING, OUTPUT = "Method", "Data", "Running", "Output"


@dataclass(frozen=True)
class Option:
    name: str
    default: Any
    group: str
    kind: values.Kind
    help: str
    recorded: bool = True  # in a result, if it is a Method or Data option

    @property
    def key(self) -> str:
        """The name in a config file."""
        return self.name.replace("_", "-")

    @property
    def flag(self) -> str:
        return f"--{self.key}"

    def check(self, value: Any, called: str) -> Any:
        """The value in its normal form. An error names the option as the user `called` it."""
        if value is None and self.default is None:
            return None
        return checked(self.kind, value, called)


def checked(kind: values.Kind, value: Any, called: str) -> Any:
    try:
        return kind.check(value)
    except InputError as error:
        raise InputError(f"{called} {error}") from None


def _option(default: Any, group: str, kind: values.Kind, help: str, **more: Any) -> Any:
    return field(default=default, metadata={"group": group, "kind": kind, "help": help, **more})


@dataclass(frozen=True)
class _Declared:
    """Checks its fields when it is made."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not OPTIONS[name].default:
                object.__setattr__(self, name, OPTIONS[name].check(value, name))

    @classmethod
    def names(cls) -> list[str]:
        return [declared.name for declared in fields(cls)]


@dataclass(frozen=True)
class Settings(_Declared):
    """What the engine needs. Only `memory` and `scratch` leave the result unchanged."""

    algorithm: str = _option("lloyd", METHOD, values.Choice(ALGORITHMS), "how centres are updated")
    # The engine sees a seeding's name, or k x d centres in the data's units. Jobs load files.
    init: Any = _option(  # noqa: RUF009 (it returns a dataclass field)
        "auto",
        METHOD,
        values.Start(),
        f"the start: {', '.join(SEEDINGS)}, a .npy or CSV file of centres, or an earlier result",
    )
    metric: str = _option("euclidean", METHOD, values.Choice(METRICS), "the distance")
    normalize: float | None = _option(
        None, METHOD, values.Positive(), "first scale each row to this sum, such as 1e4"
    )
    log1p: bool = _option(False, METHOD, values.Flag(), "then take log(1 + x) of each value")
    scale: str | None = _option(
        None, METHOD, values.Choice(SCALINGS), "rescale each feature before clustering"
    )
    pca: int | None = _option(
        None, METHOD, values.Count(), "cluster on this many leading principal components"
    )
    whiten: bool = _option(False, METHOD, values.Flag(), "give each component unit variance")
    size_min: int | str | None = _option(
        None,
        METHOD,
        values.SizeBound(is_upper=False),
        "the fewest rows in a cluster: a count, or a multiple of the mean size such as 0.9x",
    )
    size_max: int | str | None = _option(
        None, METHOD, values.SizeBound(is_upper=True), "the most rows in a cluster, such as 1.05x"
    )
    n_init: int = _option(1, METHOD, values.Count(), "starts to try; the best is kept")
    oversampling_factor: float | None = _option(
        None, METHOD, values.Positive(), "rows that k-means|| draws in a round, if more than 2k"
    )
    init_max_iter: int | None = _option(
        None, METHOD, values.Count(least=0), "the rounds of k-means||, if fewer than 5"
    )
    max_iter: int = _option(300, METHOD, values.Count(), "the most iterations")
    tol: float | None = _option(
        None,
        METHOD,
        values.Tolerance(),
        "stop when an iteration lowers the objective by less than this fraction; "
        "0 runs until no row moves (default: 1e-5, or more at large k or with size bounds)",
    )
    seed: int = _option(0, METHOD, values.Count(least=0), "the random seed")
    weights: str | None = _option(
        None, METHOD, values.Text("NAME|PATH"), "a column or an array of row weights"
    )
    sample: int | float | None = _option(
        None,
        METHOD,
        values.CountOrShare(),
        "train on this many rows, or this share of them, then label all",
    )
    columns: tuple[str, ...] | None = _option(
        None, DATA, values.Names(), "the columns or variables to use as features"
    )
    exclude: tuple[str, ...] | None = _option(
        None, DATA, values.Names(), "the columns, variables or bands to leave out of the features"
    )
    stack: bool = _option(
        False, DATA, values.Flag(), "the files are the bands of one image, not further rows"
    )
    metadata: Any = _option(  # noqa: RUF009
        None,
        DATA,
        values.Table(),
        "a table with a row for each input row, for IDs, weights and kept columns",
        recorded=False,
    )
    id_column: str | None = _option(
        None, DATA, values.Text(), "the column that names each row, carried to the output"
    )
    feature_dim: str | int | tuple[str | int, ...] | None = _option(
        None, DATA, values.Axis(), "the dimensions of a cube that hold the features, as in lat,lon"
    )
    # A number, or "none". Readers see only the number.
    nodata: Any = _option(  # noqa: RUF009
        None, DATA, values.Nodata(), "a value that marks missing data; none ignores a declared one"
    )
    missing: str = _option(
        "skip",
        DATA,
        values.Choice(("skip", "error", *FILLINGS)),
        "what to do with rows that lack a value, or how to fill their gaps",
    )
    max_skipped: int | float | None = _option(
        None,
        DATA,
        values.Limit(),
        "fail if more rows than this count, or a share such as 1%, are skipped as missing",
        recorded=False,  # it stops a job, but changes no result
    )
    match: str = _option(
        "name",
        DATA,
        values.Choice(("name", "position")),
        "how features are paired with those of a model, or of given centres",
        recorded=False,  # it shows in the features and the centres, which are
    )
    memory: int | None = _option(
        None, RUNNING, values.Size(), "the budget per process, such as 2GB (default: detected)"
    )
    scratch: str | None = _option(
        None,
        RUNNING,
        values.FolderOrNone(),
        "a local folder for rows that do not fit the budget (default: the temporary folder)",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bounds_sizes and self.algorithm != "lloyd":
            raise InputError(
                f"The {self.algorithm} algorithm cannot keep --size-min or --size-max: it moves "
                "one row at a time, and full clusters must trade rows. Use lloyd."
            )
        if self.bounds_sizes and self.metric == "manhattan":
            raise InputError(
                "--size-min and --size-max cannot use the manhattan metric: they need centres that "
                "are means. Use euclidean, cosine or correlation."
            )
        if self.whiten and not self.pca:
            raise InputError("--whiten rescales the components of --pca. Give that too.")
        if self.metric == "manhattan" and self.algorithm != "lloyd":
            raise InputError(
                f"The {self.algorithm} algorithm cannot use the manhattan metric: it updates the "
                "centres after every row, and a median cannot be updated from one row. Use lloyd."
            )

    @property
    def bounds_sizes(self) -> bool:
        return bool(self.size_min or self.size_max)

    def check_skipped(self, skipped: int, rows: int, cause: str = "") -> None:
        limit = self.max_skipped
        if limit is None:
            return
        is_share = isinstance(limit, float)
        if skipped > (limit * rows * (1 + 1e-15) if is_share else limit):  # 0.29 * 100 < 29
            allowed = f"{100 * limit:g}%" if is_share else f"{limit:,}"
            raise InputError(
                f"{skipped:,} of {rows:,} rows ({100 * skipped / rows:.3g}%) would be skipped as "
                f"missing, but --max-skipped allows {allowed}.{cause}"
            )


@dataclass(frozen=True)
class RunOptions(_Declared):
    """Where a stored job runs and what it writes. They may differ between runs of one job."""

    scheduler: str | None = _option(
        None, RUNNING, values.Text("ADDRESS"), "run on this Dask scheduler's cluster"
    )
    scheduler_file: str | None = _option(
        None, RUNNING, values.File(), "run on the cluster that this Dask scheduler file names"
    )
    overwrite: bool = _option(
        False, OUTPUT, values.Flag(), "replace the result or the checkpoint of a different job"
    )
    distances: bool = _option(
        False, OUTPUT, values.Flag(), "also store each row's distance to its centre"
    )
    nearest: int | None = _option(
        None, OUTPUT, values.Count(), "also store the N nearest centres of each row, in order"
    )
    centers: str | None = _option(
        None, OUTPUT, values.File(), "also write the centres to a .npy or .csv file"
    )
    labels: str | None = _option(
        None,
        OUTPUT,
        values.File(),
        "also write the labels to a .npy, .tif or .nc file, or to a folder, by input file",
    )
    table: str | None = _option(
        None, OUTPUT, values.File(), "also write the labels to a .parquet or .csv file"
    )
    grouped: str | None = _option(
        None,
        OUTPUT,
        values.File(),
        "also write the rows to a folder of Parquet files, by cluster and distance",
    )
    per_cluster: int | None = _option(
        None, OUTPUT, values.Count(), "limit --grouped to the N rows nearest each centre"
    )
    keep: tuple[str, ...] | None = _option(
        None, OUTPUT, values.Names(), "input columns to carry into --table, --grouped and --report"
    )
    report: str | None = _option(
        None, OUTPUT, values.File(), "also write the HTML report, as dkm report does"
    )
    json: bool = _option(False, OUTPUT, values.Flag(), "print the summary as one JSON object")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.per_cluster and not self.grouped:
            raise InputError("--per-cluster limits the rows of --grouped. Give that too.")
        if self.keep and not (self.table or self.grouped or self.report):
            raise InputError(
                "--keep adds columns to --table, --grouped or the --report of a fit or a sweep. "
                "Give one of them."
            )


OPTIONS = {
    declared.name: Option(declared.name, declared.default, **declared.metadata)
    for declared in (*fields(Settings), *fields(RunOptions))
}


_FLAG = re.compile(r"(?<!\S)--([a-z][a-z\d-]*)( \d[\d.e+-]*(?<=\d)| [a-z]+)?")
_PARAMETERS = {name: name for name in (*Settings.names(), "overwrite")}
_PARAMETERS |= {"seed": "random_state", "weights": "sample_weight"}


def in_python(message: str) -> str:
    """Messages name options as flags. This gives the parameters that a Python caller knows."""

    def parameter(found: re.Match[str]) -> str:
        option, word = found[1].replace("-", "_"), (found[2] or "").strip()
        if not (name := _PARAMETERS.get(option)):
            return found[0]
        kind = OPTIONS[option].kind
        if word[:1].isdigit():
            return f"{name}={word}"
        if word == "none" or (isinstance(kind, values.Choice) and word in kind.choices):
            return f'{name}="{word}"'
        return (f"{name}=True" if isinstance(kind, values.Flag) else f"`{name}`") + (found[2] or "")

    return _FLAG.sub(parameter, message)


@contextmanager
def python_errors() -> Iterator[None]:
    """Decorates what Python users call."""
    try:
        yield
    except (InputError, RunError) as error:
        error.args = in_python(error.args[0]), *error.args[1:]
        raise
