"""The HTML report, and the view that a notebook shows."""

import os
from functools import cache
from typing import Any

import jinja2
import matplotlib.style
from matplotlib.colors import to_hex

from dkm.errors import InputError
from dkm.report import words
from dkm.report.drawing import cluster_colours
from dkm.report.gallery import FIT_PLOTS, SWEEP_PLOTS, Plots, as_result, panels
from dkm.report.portrait import Portrait
from dkm.selection.catalogue import INDICES
from dkm.storage.location import overlaps
from dkm.storage.place import Place
from dkm.storage.result import Result

MOST_LISTED = 1_000  # clusters, or values of k
MOST_IN_NOTEBOOK = 20
_OPENING = b'<!doctype html>\n<html lang="en" data-generator="dkm">'


def report_html(subject: Any, *, k: int | None = None) -> str:
    """The report on a fitted `KMeans`, a `Sweep` or a result's path, as one HTML page."""
    result = as_result(subject, k)
    return _render("report.html", result, MOST_LISTED, FIT_PLOTS, SWEEP_PLOTS)


def notebook_html(subject: Any) -> str:
    """A short form of the report that sits inside another page."""
    result = as_result(subject)
    fit_plots = {} if result.sweep else {name: FIT_PLOTS[name] for name in ("projection", "sizes")}
    sweep_plots = {name: SWEEP_PLOTS[name] for name in ("vote", "elbow")}
    return _render("notebook.html", result, MOST_IN_NOTEBOOK, fit_plots, sweep_plots)


def write_report(
    subject: Any, path: str | os.PathLike[str], *, k: int | None = None, overwrite: bool = False
) -> None:
    """Write the report. Only an earlier report is ever replaced, and only with `overwrite`."""
    place = check_destination(path)
    if isinstance(subject, str | os.PathLike) and overlaps(os.fspath(subject), place.url):
        raise InputError(f"Writing {place} would change the result. Choose another path.")
    page = report_html(subject, k=k).encode(errors="replace")
    earlier = place.read()
    if earlier == page:
        return
    if earlier is not None and not overwrite:
        raise InputError(f"{place} holds another report. Add --overwrite to replace it.")
    if place.local:
        place.filesystem.makedirs(place.path.rpartition("/")[0] or "/", exist_ok=True)
    place.write(page)


def check_destination(path: str | os.PathLike[str]) -> Place:
    place = Place.at(path)
    if place.exists() and not (
        place.is_file() and place.filesystem.head(place.path, len(_OPENING)) == _OPENING
    ):
        raise InputError(
            f"{place} already holds something that is not a dkm report, and that is never "
            "replaced. Choose another path."
        )
    return place


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dkm.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": words.number,
        "precise": words.precise,
        "percent": words.percent,
        "short": words.shortened,
        "count": "{:,}".format,
    }
    environment.globals |= {"words": words, "INDICES": INDICES, "MOST_LISTED": MOST_LISTED}
    return environment


def _render(
    template: str, result: Result, listed: int, fit_plots: Plots, sweep_plots: Plots
) -> str:
    portrait = Portrait(result)
    colours = cluster_colours(portrait)
    page = _templates().get_template(template)
    with matplotlib.style.context("default"):  # a user's dark style would be lost on a white page
        return page.render(
            portrait=portrait,
            summary=result.summary,
            settings=result.settings,
            sweep=result.sweep,
            colours={int(one): to_hex(colours[one]) for one in portrait.largest(listed)},
            fit_panels=panels(fit_plots, portrait),
            sweep_panels=panels(sweep_plots, portrait) if result.sweep else [],
        )
