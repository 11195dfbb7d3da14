"""A job's summary on stdout, for a person or as JSON."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dkm.jobs.job import Job
from dkm.storage.location import redact

Summary = dict[str, Any]

MOST_NAMES = 30
MOST_CLUSTERS = 20
MOST_COLUMNS = 6
_ENDINGS = {
    "converged": "no row changed cluster",
    "tol": "the objective fell by less than --tol",
    "near-ties": "the only moves left were near-ties",
    "max_iter": "NOT converged: it reached --max-iter",
}


def show(job: Job, summary: Summary, describe: Callable[[], str]) -> None:
    print(json.dumps(summary) if job.options.json else describe())


def describe_fit(job: Job, summary: Summary, centers: Any) -> str:
    squares = summary["sums_of_squares"]
    share = squares["between"] / squares["total"] if squares["total"] else 0.0
    facts = [
        *input_facts(summary),
        ("Iterations", f"{summary['n_iter']:,}; {_ENDINGS[summary['stop_reason']]}"),
        ("Inertia", f"{summary['inertia']:.10g}"),
        (
            "Squares",
            f"total {squares['total']:.6g} = within {squares['within']:.6g} + between "
            f"{squares['between']:.6g} ({share:.1%})",
        ),
    ]
    if drift := summary.get("drift"):
        farthest = drift["clusters"].index(drift["max"])
        moved = f"mean {drift['mean']:.4g}, most {drift['max']:.4g} (cluster {farthest})"
        facts.append(("Drift", moved))
    return _page(job, summary, facts, _clusters(summary, centers))


def describe_labels(job: Job, summary: Summary) -> str:
    facts = [*input_facts(summary), ("Inertia", f"{summary['inertia']:.10g}")]
    return _page(job, summary, facts, _clusters(summary, None))


def input_facts(summary: Summary) -> Iterator[tuple[str, str]]:
    rows = f"{summary['n_rows']:,}"
    if summary.get("n_skipped"):
        rows += f" used; {summary['n_skipped']:,} skipped as missing, and labelled -1"
    yield "Rows", rows
    names = f": {_listed(summary['features'])}" if summary.get("features") else ""
    yield "Features", f"{summary['n_features']:,}{names}"
    if summary.get("left_out"):
        yield "Left out", _listed(summary["left_out"])
    yield from (("Note", note) for note in summary.get("notes", ()))


def run_facts(job: Job, summary: Summary) -> Iterator[tuple[str, str]]:
    cost = f"{summary['seconds']:.2f} s, {summary['store_reads']:.3g} x the input read"
    if summary["resumed_from"] is not None:
        cost += f", resumed from iteration {summary['resumed_from']}"
    yield "Cost", cost
    outputs = (job.output, job.options.table, job.options.report)
    yield "Output", ", ".join(redact(path) for path in outputs if path)


def format_facts(facts: Sequence[tuple[str, str]]) -> str:
    return "\n".join(f"{name:<12}{printable(text)}" for name, text in facts)


def format_table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in cells)


def printable(text: str) -> str:
    """Names come from the user's data, and must not steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _page(job: Job, summary: Summary, facts: list[tuple[str, str]], table: str) -> str:
    return f"{table}\n\n{format_facts([*facts, *run_facts(job, summary)])}"


def _clusters(summary: Summary, centers: Any) -> str:
    """The sizes, and the centres if they fit beside them."""
    counts = summary["counts"]
    width = summary["n_features"]
    names: list[str] = []
    if centers is not None and width <= MOST_COLUMNS:
        names = summary["features"] or [f"x{column}" for column in range(width)]
    rows = [["cluster", "rows", "share", *names]]
    for cluster, count in enumerate(counts[:MOST_CLUSTERS]):
        center = [f"{value:.5g}" for value in centers[cluster]] if names else []
        rows.append([str(cluster), f"{count:,}", f"{count / max(sum(counts), 1):.1%}", *center])
    if len(counts) <= MOST_CLUSTERS:
        return format_table(rows)
    return (
        f"{format_table(rows)}\n... and {len(counts) - MOST_CLUSTERS:,} more. Sizes run from "
        f"{min(counts):,} to {max(counts):,} rows."
    )


def _listed(names: Sequence[str]) -> str:
    more = len(names) - MOST_NAMES
    return ", ".join(names[:MOST_NAMES]) + (f" and {more:,} more" if more > 0 else "")
