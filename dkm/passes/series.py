"""Which features are steps of one series, and where each lies along it, from their names.

A name holds its coordinate, as in `ndvi:2024-06-01`, however the features were chosen, ordered or
gathered from files.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d(?::\d\d(?::\d\d(?:\.\d+)?)?)?(?!\d))?")
_CLOCK = re.compile(r"(\d\d?):(\d\d)(?::(\d\d))?")
_NUMBER = re.compile(r"(-?\d+(?:\.\d*)?(?:e[-+]?\d+)?)( \w+ since .*)?")


class _Step(NamedTuple):
    series: str
    kind: str  # "date", "text", or for a number its units
    value: str | float


def _parse(name: str) -> _Step:
    if date := _DATE.search(name):
        # What is joined to the date, such as the rest of a file's name, may differ between steps.
        before, after = (
            name[: date.start()].rpartition(":")[0],
            name[date.end() :].partition(":")[2],
        )
        return _Step(f"{before}:{after}".strip(":"), "date", date[0])
    if clock := _CLOCK.fullmatch(name):
        return _Step(
            "", "clock", sum(int(x) * 60 ** (2 - n) for n, x in enumerate(clock.groups("0")))
        )
    series, colon, step = name.partition(":")
    if not colon or _NUMBER.fullmatch(name):
        series, step = "", name
    if number := _NUMBER.fullmatch(step):
        return _Step(series, number[2] or "", float(number[1]))
    return _Step(series, "text", step)


def _since_first(dates: list[str], calendar: str | None) -> np.ndarray:
    if calendar not in (None, "standard", "gregorian", "proleptic_gregorian"):
        import cftime

        parts: Any = (map(int, re.findall(r"\d+", date)[:6]) for date in dates)
        times = [partial(cftime.datetime, calendar=calendar)(*each) for each in parts]
        return np.array([(time - times[0]).total_seconds() for time in times])
    stamps = np.array(dates, "datetime64")
    return np.asarray((stamps - stamps[0]).astype(float))


def _positions(steps: list[_Step], calendar: str | None) -> np.ndarray:
    """Steps that have no coordinate are evenly spaced, in their order."""
    values, kind = [step.value for step in steps], steps[0].kind
    with suppress(ValueError):  # only like a date
        if kind == "date":
            return _since_first(list(map(str, values)), calendar)
    if kind not in ("date", "text") and len(set(values)) == len(values):
        return np.array(values, float)
    return np.arange(len(steps), dtype=float)


def series_of(
    names: Sequence[str], calendar: str | None = None, by_band: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's series, by number, and its position there.

    `by_band` says that names are such as `june:red`, where the series comes last.
    """
    if by_band and not any(map(_DATE.search, names)):
        names = [":".join(name.partition(":")[::-1]).strip(":") for name in names]
    steps = list(map(_parse, names))
    members: dict[object, list[int]] = {}
    for feature, step in enumerate(steps):
        members.setdefault((step.series, step.kind), []).append(feature)
    # Beside true series, plain names are variables that have no steps, such as an elevation.
    if len(members) > 1 and any(
        len(each) > 1 for key, each in members.items() if key != ("", "text")
    ):
        members |= {feature: [feature] for feature in members.pop(("", "text"), [])}
    elif len(members) > 1:
        return np.zeros(len(names), int), np.arange(len(names), dtype=float)
    series, positions = np.empty(len(names), int), np.empty(len(names))
    for number, features in enumerate(members.values()):
        series[features] = number
        positions[features] = _positions([steps[each] for each in features], calendar)
    return series, positions
