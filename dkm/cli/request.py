"""What a command line asks for: its flags, laid over its config file."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import dkm
from dkm import values
from dkm.cli.commands import COMMANDS, Argument, Command
from dkm.errors import InputError, suggestion
from dkm.jobs.job import Job
from dkm.settings import OPTIONS, OUTPUT, RUNNING, Option, RunOptions, Settings, checked


@dataclass(frozen=True)
class Request:
    command: str
    values: dict[str, Any]  # those that were given, checked, by field name

    @property
    def dry_run(self) -> bool:
        return COMMANDS[self.command].takes_dry_run and self.values.get("dry_run", False)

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


def parse_request(argv: Sequence[str]) -> Request:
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
    given = command.defaults | _configured(flags) | flags
    return Request(name, _check(name, command, given))


def _join_negatives(argv: Sequence[str]) -> list[str]:
    """argparse would take the number in `--nodata -3.4e38` for an option."""
    words: list[str] = []
    for word in argv:
        if words and re.fullmatch(r"--[\w-]+", words[-1]) and re.match(r"-([\d.]|inf$)", word):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def _configured(flags: dict[str, Any]) -> dict[str, Any]:
    if "config" not in flags:
        return {}
    from dkm.cli.config import load_config

    config = load_config(flags["config"])
    if "scheduler" in flags or "scheduler_file" in flags:
        for name in ("scheduler", "scheduler_file", "cluster"):
            config.pop(name, None)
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
            advice = "Join the names with commas" if self.dest == "columns" else "Give it once"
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
        text += f" (default: {default})"
    return {"type": kind.parse, "metavar": kind.metavar, "help": text}
