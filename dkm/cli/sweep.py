"""`dkm sweep`."""

import textwrap

from dkm.cli.progress import Display
from dkm.cli.request import Request
from dkm.cli.summary import Summary, format_facts, format_table, input_facts, run_facts, show
from dkm.jobs.job import Job
from dkm.jobs.sweep import run_sweep
from dkm.selection.catalogue import INDICES

_COLUMNS = {
    "explained_variance": ("explained", "{:.1%}"),
    "calinski_harabasz": ("Calinski-Harabasz", "{:,.1f}"),
    "davies_bouldin": ("Davies-Bouldin", "{:.3f}"),
    "silhouette": ("silhouette", "{:.3f}"),
}


def run(request: Request) -> None:
    job = request.job()
    with Display() as display:
        summary = run_sweep(job, display)
    show(job, summary, lambda: _describe(job, summary))


def _describe(job: Job, summary: Summary) -> str:
    facts = [*input_facts(summary["results"][0])]
    if sampled := summary["indices"].get("silhouette"):
        facts.append(("Sample", f"{sampled['sample_size']:,} rows for the silhouette"))
    facts += run_facts(job, summary)
    return "\n\n".join([_table(summary), _choices(summary), format_facts(facts), _verdict(summary)])


def _table(summary: Summary) -> str:
    columns = [
        (*column, summary["indices"][name]["values"])
        for name, column in _COLUMNS.items()
        if name in summary["indices"]
    ]
    columns.append(("support", "{:.0%}", summary["support"]))
    rows = [["k", "inertia", *(title for title, _, _ in columns), ""]]
    for place, result in enumerate(summary["results"]):
        cells = ["-" if at[place] is None else form.format(at[place]) for _, form, at in columns]
        rows.append([str(result["k"]), f"{result['inertia']:.6g}", *cells, _marks(summary, result)])
    return "\n".join(line.rstrip() for line in format_table(rows).splitlines())


def _marks(summary: Summary, result: Summary) -> str:
    marks = []
    if result["k"] == summary["best_k"] and summary["has_clusters"] is not False:
        marks.append("<- best")
    if not result["converged"]:
        marks.append("(not converged)")
    return " ".join(marks)


def _choices(summary: Summary) -> str:
    chosen_by: dict[int, list[str]] = {}
    for name, index in summary["indices"].items():
        if index["choice"]:
            chosen_by.setdefault(index["choice"], []).append(INDICES[name].title)
    lines = [
        textwrap.fill(
            ", ".join(titles),
            width=90,
            initial_indent=f"k={k}".ljust(12),
            subsequent_indent=" " * 12,
            break_on_hyphens=False,
        )
        for k, titles in sorted(chosen_by.items())
    ]
    return "\n".join(["Each index's choice:", *lines])


def _verdict(summary: Summary) -> str:
    headline = f"Best k: {summary['best_k']}"
    if summary["has_clusters"] is False:
        headline = f"No clusters found. The stored default is k={summary['best_k']}."
    return "\n".join([headline, *summary["cautions"]])
