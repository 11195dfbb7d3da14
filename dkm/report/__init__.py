"""The HTML report, a notebook's view and the plots by name, made from a result alone."""

import os
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import jinja2
import matplotlib
import matplotlib.style
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from dkm.errors import InputError, suggestion
from dkm.report import data, distributions, field_maps, fit_plots, sweep_plots
from dkm.report.data import ReportData
from dkm.report.drawing import STYLE, Panel
from dkm.report.label_map import label_map
from dkm.selection import standouts
from dkm.selection.consensus import INDICES, verdict
from dkm.selection.standouts import MOST_LISTED
from dkm.storage.location import overlaps
from dkm.storage.paths import StoragePath
from dkm.storage.result import Result
from dkm.storage.result_reading import read_result

Plots = dict[str, Callable[[ReportData], Panel | None]]  # None where there is nothing to show

FIT_PLOTS: Plots = {
    "map": label_map,
    "fields": field_maps.center_maps,
    "anomalies": field_maps.anomaly_maps,
    "images": fit_plots.images,
    "projection": fit_plots.projection,
    "silhouette": fit_plots.silhouette,
    "centers": fit_plots.centers,
    "sizes": distributions.sizes,
    "spread": distributions.spread,
    "drift": distributions.drift,
    "convergence": fit_plots.convergence,
}
SWEEP_PLOTS: Plots = {
    "vote": sweep_plots.vote,
    "elbow": sweep_plots.elbow,
    "silhouette": sweep_plots.silhouettes,
    "gap": sweep_plots.gap,
}
MOST_IN_NOTEBOOK = 20
_OPENING = b'<!doctype html>\n<html lang="en" data-generator="dkm">'


def as_result(subject: Any, k: int | None = None) -> Result:
    """The result behind a path, a fitted `KMeans` or a `Sweep`; with `k`, that of one model."""
    if isinstance(subject, str | os.PathLike):
        subject = read_result(subject, k)
    if k is not None and hasattr(subject, "model"):
        subject = subject.model(k)
    result = getattr(subject, "result_", subject)
    if not isinstance(result, Result):
        raise InputError("Give a fitted KMeans, a sweep, or the path of a result.")
    if not result.clusters.counts.any():
        raise InputError("This model was made from given centres, so it has no rows to describe.")
    if k is not None and k != len(result.fit.model.centers):
        raise InputError(f"This model has {len(result.fit.model.centers)} clusters, not {k}.")
    return result


def plot(subject: Any, name: str, *, k: int | None = None) -> Figure:
    """One of the report's plots, as a Matplotlib figure.

    `subject` is a fitted `KMeans`, a `Sweep` or a result's path. A sweep has "vote", "elbow",
    "silhouette" and "gap", and the plots of its best model, or of the one that `k` names:
    "projection", "silhouette", "centers", "sizes", "spread", "drift", "convergence", "map",
    "fields", "anomalies" and "images".
    """
    result = as_result(subject, k)
    known = FIT_PLOTS | SWEEP_PLOTS if result.sweep else FIT_PLOTS
    if name not in known:
        names = ", ".join(known)
        raise InputError(f"The plots are {names}, not {name!r}.{suggestion(str(name), known)}")
    with matplotlib.rc_context(STYLE):
        panel = known[name](ReportData(result))
    if panel is None:
        raise InputError(f"The {name} plot does not apply to this result.")
    panel.figure.suptitle(panel.title)
    return panel.figure


def report_html(subject: Any, *, k: int | None = None) -> str:
    """The report on a fitted `KMeans`, a `Sweep` or a result's path, as one HTML page."""
    report = ReportData(as_result(subject, k))
    leading = ("sizes", "spread", "drift") if report.has_many else ()
    left_out = {"spread", *leading, *(["centers"] if report.is_embedding else [])}
    of_fit = [name for name in FIT_PLOTS if name not in left_out]
    return _render("report.html", report, MOST_LISTED, of_fit, SWEEP_PLOTS, leading)


def notebook_html(subject: Any) -> str:
    """A short form of the report that sits inside another page."""
    result = as_result(subject)
    of_fit = () if result.sweep else ("projection", "sizes")
    return _render("notebook.html", ReportData(result), MOST_IN_NOTEBOOK, of_fit, ("vote", "elbow"))


def write_report(
    subject: Any, path: str | os.PathLike[str], *, k: int | None = None, overwrite: bool = False
) -> None:
    """Write the report. Only an earlier report is ever replaced, and only with `overwrite`."""
    stored = check_destination(path)
    if isinstance(subject, str | os.PathLike) and overlaps(os.fspath(subject), stored.url):
        raise InputError(f"Writing {stored} would change the result. Choose another path.")
    page = report_html(subject, k=k).encode(errors="replace")
    earlier = stored.read()
    if earlier == page:
        return
    if earlier is not None and not overwrite:
        raise InputError(f"{stored} holds another report. Add --overwrite to replace it.")
    stored.parent.make_folder()
    stored.write(page)


def check_destination(path: str | os.PathLike[str]) -> StoragePath:
    stored = StoragePath.at(path)
    if stored.exists() and not (
        stored.is_file() and stored.filesystem.head(stored.path, len(_OPENING)) == _OPENING
    ):
        raise InputError(
            f"{stored} already holds something that is not a dkm report, and that is never "
            "replaced. Choose another path."
        )
    return stored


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
        "number": data.number,
        "precise": data.precise,
        "percent": data.percent,
        "short": data.shortened,
        "start": data.start_of,
        "count": "{:,}".format,
        "hex": to_hex,
    }
    environment.globals["verdict"] = verdict
    environment.globals |= {"INDICES": INDICES, "MOST_LISTED": MOST_LISTED, "standouts": standouts}
    return environment


def _render(
    template: str,
    report: ReportData,
    listed: int,
    of_fit: Iterable[str],
    of_sweep: Iterable[str],
    leading: Iterable[str] = (),
) -> str:
    result = report.result

    def panels(plots: Plots, names: Iterable[str]) -> list[Panel]:
        with matplotlib.rc_context(STYLE):
            return list(filter(None, (plots[name](report) for name in names)))

    page = _templates().get_template(template)
    with matplotlib.style.context("default"):  # a user's dark style would be lost on a white page
        return page.render(
            report=report,
            summary=result.summary,
            settings=result.settings,
            sweep=result.sweep,
            largest=report.largest(listed),
            leading_panels=panels(FIT_PLOTS, leading),
            fit_panels=panels(FIT_PLOTS, of_fit),
            sweep_panels=panels(SWEEP_PLOTS, of_sweep) if result.sweep else [],
        )
