"""What each command takes, and what a command line asks for: its flags over its config file."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import dkm
from dkm import values
from dkm.errors import InputError, suggestion
from dkm.jobs import Job
from dkm.selection import SWEEP_TOL
from dkm.settings import DATA, OPTIONS, OUTPUT, RUNNING, Option, RunOptions, Settings, checked


@dataclass(frozen=True)
class Argument:
    name: str
    metavar: str
    help: str
    flags: tuple[str, ...] = ()  # none for a positional argument
    kind: values.Kind = values.File()  # noqa: RUF009 (it has no state)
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
    helps: dict[str, str] = field(default_factory=dict)  # likewise


def _output(metavar: str, help: str, required: bool = True) -> Argument:
    return Argument("output", metavar, help, ("-o", "--output"), required=required)


def _group(group: str, but: str = "") -> tuple[str, ...]:
    return tuple(name for name, option in OPTIONS.items() if option.group == group and name != but)


_INPUT = Argument(
    "input", "INPUT", "the data: paths, URLs, folders or patterns", kind=values.Paths()
)
_RESULT = Argument("result", "RESULT.zarr", "the result of a fit or a sweep")
_MODEL = Argument("result", "MODEL", "the result of a fit or a sweep, or .npy or CSV centres")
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
        "label new data with a fitted model, or with centres",
        (_MODEL, _INPUT, _output("LABELS.zarr", "where the labels go"), _WHICH_K),
        ("metric", *_group(DATA), *_group(RUNNING, but="scratch"), *_group(OUTPUT, but="report")),
        helps={
            "metric": "the distance to centres from a file, as a result has its own",
            "keep": "input columns to carry into --table and --grouped",
        },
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
        helps={"overwrite": "replace an earlier report"},
    ),
    "convert": Command(
        "write any input as well-chunked Zarr",
        (_INPUT, _output("DATA.zarr", "where the data goes")),
        (
            *("weights", "columns", "exclude", "stack", "metadata", "id_column", "feature_dim"),
            *("nodata", "memory", "overwrite", "json"),
        ),
        helps={"overwrite": "replace an earlier conversion that differs"},
    ),
}


@dataclass(frozen=True)
class Invocation:
    command: str
    values: dict[str, Any]  # those that were given, checked, by field name

    def job(self) -> Job:
        k = self.values.get("k", ())
        return Job(
            self.values["input"],
            self.values["output"],
            k if isinstance(k, tuple) else (k,),
            Settings(**self._pick(Settings.names())),
            RunOptions(**self._pick(RunOptions.names())),
            self.values.get("cluster"),
        )

    def _pick(self, names: list[str]) -> dict[str, Any]:
        return {name: self.values[name] for name in names if name in self.values}


def parse_arguments(argv: Sequence[str]) -> Invocation:
    parser = _parser()
    parsed, unknown = parser.parse_known_args(_join_negatives(argv))
    flags = vars(parsed)
    name = flags.pop("command")
    if name is None:
        parser.error(f"give a command: {', '.join(COMMANDS)}")
    command = COMMANDS[name]
    if unknown:
        known = [OPTIONS[option].flag for option in command.options]
        hint = suggestion(unknown[0].partition("=")[0], known) or f" See dkm {name} --help."
        raise InputError(f"dkm {name} does not take {unknown[0]!r}.{hint}")
    given = command.defaults | _configured(name, flags) | flags
    return Invocation(name, _check(name, command, given))


def _join_negatives(argv: Sequence[str]) -> list[str]:
    """argparse would take the number in `--nodata -3.4e38` for an option."""
    words: list[str] = []
    for word in argv:
        if words and re.fullmatch(r"--[\w-]+", words[-1]) and re.match(r"-([\d.]|inf$)", word):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def _configured(command: str, flags: dict[str, Any]) -> dict[str, Any]:
    if "config" not in flags:
        return {}
    from dkm.cli.config import load_config

    config = load_config(flags["config"])
    if "scheduler" in flags or "scheduler_file" in flags:
        for name in ("scheduler", "scheduler_file", "cluster"):
            config.pop(name, None)
    if command == "predict":  # which may share the file of a sweep, or of a fit with a report
        if not isinstance(config.get("k"), int):
            config.pop("k", None)
        if {"table", "grouped"}.isdisjoint(config | flags):
            config.pop("keep", None)
    return config


def _check(name: str, command: Command, given: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {key: given[key] for key in ("cluster", "dry_run") if key in given}
    missing = [a.usage for a in command.arguments if a.required and a.name not in given]
    if missing:
        raise InputError(f"dkm {name} needs {', '.join(missing)}. See dkm {name} --help.")
    for argument in command.arguments:
        if argument.name in given:
            found[argument.name] = checked(argument.kind, given[argument.name], argument.called)
    for key in command.options:
        if key in given:
            found[key] = OPTIONS[key].check(given[key], OPTIONS[key].flag)
    return found


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


class _Once(argparse.Action):
    """argparse would keep the last of an option's values, and drop the others."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if (first := vars(namespace).setdefault(self.dest, value)) is not value and first != value:
            is_list = self.dest in ("columns", "exclude", "keep")
            advice = "Join the names with commas" if is_list else "Give it once"
            raise InputError(f"{flag} is given twice, as {first} and as {value}. {advice}.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="dkm", description=dkm.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"dkm {dkm.__version__}")
    subparsers = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.help,
            description=f"{command.help[0].upper()}{command.help[1:]}.",
            usage=" ".join([f"dkm {name}", *(a.synopsis for a in command.arguments), "[options]"]),
            argument_default=argparse.SUPPRESS,  # so that only typed flags beat the config file
            allow_abbrev=False,
        )
        subparser.register("action", None, _Once)  # the default action
        _declare(subparser, command)
    return parser


def _declare(parser: argparse.ArgumentParser, command: Command) -> None:
    for argument in command.arguments:
        _declare_argument(parser, argument)
    options = [OPTIONS[name] for name in command.options]
    titles = dict.fromkeys([*(option.group for option in options), OUTPUT])
    groups = {title: parser.add_argument_group(title) for title in titles}
    for option in options:
        option = replace(option, help=command.helps.get(option.name, option.help))
        shown = _option_arguments(option, command.defaults.get(option.name, option.default))
        groups[option.group].add_argument(option.flag, **shown)
    if command.takes_config:
        groups[RUNNING].add_argument(
            "--config", metavar="JOB.toml", help="read the job from a file; flags win"
        )
    if command.takes_dry_run:
        groups[RUNNING].add_argument(
            "--dry-run", action="store_true", help="check the job and print its plan, then stop"
        )


def _declare_argument(parser: argparse.ArgumentParser, argument: Argument) -> None:
    shown: dict[str, Any] = {"metavar": argument.metavar, "help": argument.help}
    if argument.flags:
        parser.add_argument(*argument.flags, dest=argument.name, type=argument.kind.parse, **shown)
    else:
        shown |= {"nargs": "+"} if isinstance(argument.kind, values.Paths) else {}
        # A config file may give it. `nargs="?"` would lose it when it is typed after an option.
        parser.add_argument(argument.name, **shown).required = False


def _option_arguments(option: Option, default: Any) -> dict[str, Any]:
    kind = option.kind
    if isinstance(kind, values.Flag):
        return {"action": "store_true", "help": option.help}
    text = option.help
    if isinstance(kind, values.Choice):
        text += f": {', '.join(kind.choices)}"
    if default is not None:
        text = f"{text.partition(' (default:')[0]} (default: {default})"
    return {"type": kind.parse, "metavar": kind.metavar, "help": text.replace("%", "%%")}
