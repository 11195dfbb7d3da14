"""The commands and what each one takes. `dkm NAME` calls `run` in `dkm/cli/NAME.py`."""

from dataclasses import dataclass, field

from dkm import values
from dkm.selection import SWEEP_TOL
from dkm.settings import DATA, OPTIONS, RUNNING


@dataclass(frozen=True)
class Argument:
    name: str
    metavar: str
    help: str
    flags: tuple[str, ...] = ()  # none for a positional argument
    kind: values.Kind = values.File()  # noqa: RUF009 (frozen)
    required: bool = True

    @property
    def called(self) -> str:
        return self.flags[0] if self.flags else self.metavar

    @property
    def usage(self) -> str:
        return " ".join([*self.flags[:1], self.metavar])

    @property
    def synopsis(self) -> str:
        return self.usage if self.required else f"[{self.usage}]"


@dataclass(frozen=True)
class Command:
    help: str
    arguments: tuple[Argument, ...]
    options: tuple[str, ...]
    takes_config: bool = True
    takes_dry_run: bool = False
    defaults: dict[str, object] = field(default_factory=dict)  # where they are not the option's


def _output(metavar: str, help: str, required: bool = True) -> Argument:
    return Argument("output", metavar, help, ("-o", "--output"), required=required)


def _group(group: str) -> tuple[str, ...]:
    return tuple(name for name, option in OPTIONS.items() if option.group == group)


_INPUT = Argument("input", "INPUT", "the data: a path or URL, which may point inside a Zarr group")
_RESULT = Argument("result", "RESULT.zarr", "the result of a fit or a sweep")
_WHICH_K = Argument(
    "k", "K", "which of a sweep's models (default: the best)", ("-k",), values.Count(), False
)


def _clustering(help: str, k: Argument, output: Argument, **defaults: object) -> Command:
    return Command(help, (_INPUT, k, output), tuple(OPTIONS), takes_dry_run=True, defaults=defaults)


COMMANDS = {
    "demo": Command(
        "make a sample Zarr store, cluster it and show the result",
        (_output("FOLDER", "keep the data and the result here", required=False),),
        ("json",),
        takes_config=False,
    ),
    "fit": _clustering(
        "cluster the rows of a dataset",
        Argument("k", "K", "the number of clusters", ("-k",), values.Count()),
        _output("RESULT.zarr", "where the result goes"),
    ),
    "predict": Command(
        "label new data with a fitted model",
        (_RESULT, _INPUT, _output("LABELS.zarr", "where the labels go"), _WHICH_K),
        (*_group(DATA), *_group(RUNNING), "overwrite", "distances", "table", "json"),
    ),
    "sweep": _clustering(
        "fit several values of k and recommend one",
        Argument("k", "RANGE", "2:10 (both ends), 2:50:4 or 4,8,16", ("-k",), values.Counts()),
        _output("SWEEP.zarr", "where the results go"),
        tol=SWEEP_TOL,
    ),
    "report": Command(
        "describe a fit or a sweep in one HTML file",
        (_RESULT, _output("REPORT.html", "where the report goes"), _WHICH_K),
        ("overwrite",),
        takes_config=False,
    ),
    "convert": Command(
        "write any input as well-chunked Zarr",
        (_INPUT, _output("DATA.zarr", "where the data goes")),
        ("weights", "columns", "id_column", "feature_dim", "nodata", "memory", "overwrite", "json"),
    ),
}
