"""A job's summary, as the command line prints it."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from dkm.jobs import Job
from dkm.storage.location import redact

if TYPE_CHECKING:  # `dkm --help` must not wait for NumPy
    from dkm.model import Model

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
_INDEX_COLUMNS = {
    "explained_variance": ("explained", "{:.1%}"),
    "calinski_harabasz": ("Calinski-Harabasz", "{:,.1f}"),
    "davies_bouldin": ("Davies-Bouldin", "{:.3f}"),
    "silhouette": ("silhouette", "{:.3f}"),
}


def describe_fit(job: Job, summary: Summary, model: "Model") -> str:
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
    if sizes := summary.get("sizes"):
        facts.append(("Sizes", _sizes(sizes)))
    if drift := summary.get("drift"):
        farthest = drift["clusters"].index(drift["max"])
        moved = f"mean {drift['mean']:.4g}, most {drift['max']:.4g} (cluster {farthest})"
        facts.append(("Drift", moved))
    return _page(job, summary, facts, _clusters(summary, model.cluster_centers))


def _sizes(sizes: Summary) -> str:
    found, cost, free = (
        f"{sizes['smallest']:,} to {sizes['largest']:,} rows",
        sizes["cost"],
        sizes["unbounded_inertia"],
    )
    if not sizes["binding"]:
        return f"{found}; the bounds do not bind"
    share = f" ({cost / free:+.2%})" if free else ""
    return f"{found}; the bounds change the inertia by {cost:+.6g}{share}"


def describe_labels(job: Job, summary: Summary) -> str:
    facts = [*input_facts(summary), ("Inertia", f"{summary['inertia']:.10g}")]
    return _page(job, summary, facts, _clusters(summary, None))


def input_facts(summary: Summary) -> Iterator[tuple[str, str]]:
    rows = f"{summary['n_rows']:,}"
    if summary.get("n_skipped"):
        rows += f" used; {summary['n_skipped']:,} skipped as missing, and labelled -1"
    if "n_files" in summary:
        yield "Files", f"{summary['n_files']:,}"
    yield "Rows", rows
    names = f": {_listed(summary['features'])}" if summary.get("features") else ""
    yield "Features", f"{summary['n_features']:,}{names}"
    if found := summary.get("components"):
        kept = f"{found['explained']:.1%} of the variance"
        yield "Components", f"{len(found['variances']):,}, with {kept}"
    if summary.get("left_out"):
        yield "Left out", _listed(summary["left_out"])
    yield from (("Note", note) for note in summary.get("notes", ()))


def _cost_facts(job: Job, summary: Summary) -> Iterator[tuple[str, str]]:
    cost = f"{summary['seconds']:.2f} s, {summary['store_reads']:.3g} x the input read"
    if summary.get("scratch_reads"):
        cost += f", {summary['scratch_reads']:.3g} x from scratch space"
    if summary["resumed_from"] is not None:
        cost += f", resumed from iteration {summary['resumed_from']}"
    yield "Cost", cost
    options = job.options
    outputs = (job.output, options.centers, options.labels, options.table, options.grouped)
    yield "Output", ", ".join(redact(path) for path in (*outputs, options.report) if path)


def format_facts(facts: Sequence[tuple[str, str]]) -> str:
    return "\n".join(f"{name:<12}{_printable(text)}" for name, text in facts)


def _format_table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[_printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in cells)


def _printable(text: str) -> str:
    """Names come from the user's data, and must not steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _page(job: Job, summary: Summary, facts: list[tuple[str, str]], table: str) -> str:
    parts = [*map(_caution, summary.get("cautions", ())), table]
    return "\n\n".join([*parts, format_facts([*facts, *_cost_facts(job, summary)])])


def _caution(sentence: str) -> str:
    return f"Caution: {_printable(sentence)}"


def _clusters(summary: Summary, centers: Any) -> str:
    """The sizes, and the centres if they fit beside them."""
    counts = summary["counts"]
    width = summary["n_features"]
    names: list[str] = []
    if centers is not None and width <= MOST_COLUMNS:
        names = summary["features"] or [f"x{column}" for column in range(width)]
    areas, total = summary.get("areas", []), max(sum(counts), 1)
    rows = [["cluster", "rows", "share", *(["km²"] if areas else []), *names]]
    for cluster, count in enumerate(counts[:MOST_CLUSTERS]):
        center = [f"{value:.5g}" for value in centers[cluster]] if names else []
        area = [_square_kilometres(areas[cluster])] if areas else []
        rows.append([str(cluster), f"{count:,}", f"{count / total:.1%}", *area, *center])
    if len(counts) <= MOST_CLUSTERS:
        return _format_table(rows)
    return (
        f"{_format_table(rows)}\n... and {len(counts) - MOST_CLUSTERS:,} more. Sizes run from "
        f"{min(counts):,} to {max(counts):,} rows."
    )


def _square_kilometres(square_metres: float) -> str:
    area = square_metres / 1e6
    return f"{area:,.0f}" if area >= 1000 else f"{area:.4g}"


def _listed(names: Sequence[str]) -> str:
    more = len(names) - MOST_NAMES
    return ", ".join(names[:MOST_NAMES]) + (f" and {more:,} more" if more > 0 else "")


def describe_plan(plan: Summary) -> str:
    from dask.utils import format_bytes

    where = f"a {plan['cluster']} cluster" if plan["cluster"] else "this machine"
    keeping = "the rows stay in memory" if plan["fits_in_memory"] else "the rows are streamed"
    facts = [
        *input_facts(plan),
        ("Size", f"{format_bytes(plan['data_bytes'])} when decoded"),
        ("k", ", ".join(map(str, plan["k"]))),
        ("Plan for", f"{where}; processes: {plan['workers']}, threads in each: {plan['threads']}"),
        ("Partitions", f"{plan['n_partitions']:,}"),
        ("Blocks", f"{plan['n_blocks']:,}, of up to {format_bytes(plan['block_bytes'])}"),
        ("Memory", f"{format_bytes(plan['memory'])} per process; {keeping}"),
    ]
    if not plan["fits_in_memory"]:
        kept = f"{format_bytes(plan['scratch_bytes'])} of rows in {plan['scratch']}"
        lack = "none" if plan["scratch"] is None else f"no room on a disk in {plan['scratch']}"
        facts.append(("Scratch", kept if plan["scratch_bytes"] else f"{lack}; rows are read again"))
    return f"{format_facts(facts)}\nDry run: nothing was clustered or written."


def describe_sweep(job: Job, summary: Summary) -> str:
    facts = [*input_facts(summary["results"][0]), ("Method", _method(job))]
    if sampled := summary["indices"].get("silhouette"):
        facts.append(("Sample", f"{sampled['sample_size']:,} rows for the silhouette"))
    best = next(result for result in summary["results"] if result["k"] == summary["best_k"])
    if areas := best.get("areas"):
        facts.append(("Areas", f"{_listed([*map(_square_kilometres, areas)])} km² at the best k"))
    facts += _cost_facts(job, summary)
    # What is wrong with every fit comes first, as it makes the rest moot.
    leading = [line for line in summary["cautions"] if line in best.get("cautions", ())]
    tables = [_index_table(summary), _choices(summary), format_facts(facts)]
    return "\n\n".join([*map(_caution, leading), *tables, _verdict(summary, leading)])


def _method(job: Job) -> str:
    settings = job.settings
    scaling = {None: "unscaled", "center": "centred", "standardize": "standardised"}
    parts = [settings.algorithm, f"{settings.metric} metric", f"features {scaling[settings.scale]}"]
    for name in ("normalize", "log1p", "pca", "whiten"):
        if value := getattr(settings, name, None):
            parts.append(f"--{name}" if value is True else f"--{name} {value:g}")
    bounds = {"--size-min": settings.size_min, "--size-max": settings.size_max}
    parts += [f"{flag} {bound}" for flag, bound in bounds.items() if bound]
    return ", ".join([*parts, f"--init {redact(str(settings.init))}", f"--seed {settings.seed}"])


def _index_table(summary: Summary) -> str:
    columns = [
        (*column, summary["indices"][name]["values"])
        for name, column in _INDEX_COLUMNS.items()
        if name in summary["indices"]
    ]
    columns.append(("support", "{:.0%}", summary["support"]))
    rows = [["k", "inertia", *(title for title, _, _ in columns), ""]]
    for place, result in enumerate(summary["results"]):
        cells = ["-" if at[place] is None else form.format(at[place]) for _, form, at in columns]
        rows.append([str(result["k"]), f"{result['inertia']:.6g}", *cells, _marks(summary, result)])
    return "\n".join(line.rstrip() for line in _format_table(rows).splitlines())


def _marks(summary: Summary, result: Summary) -> str:
    marks = []
    if result["k"] == summary["best_k"] and summary["has_clusters"] is not False:
        marks.append("<- best")
    if not result["converged"]:
        marks.append("(not converged)")
    return " ".join(marks)


def _choices(summary: Summary) -> str:
    from dkm.selection.consensus import INDICES

    chosen_by: dict[int, list[str]] = {}
    for name, index in summary["indices"].items():
        if index["choice"] and index["votes"]:
            title = f"{INDICES[name].title}\N{NO-BREAK SPACE}({index['votes']})"
            chosen_by.setdefault(index["choice"], []).append(title)
    lines = [
        textwrap.fill(
            ", ".join(titles),
            width=90,
            initial_indent=f"k={k}".ljust(12),
            subsequent_indent=" " * 12,
            break_on_hyphens=False,
        ).replace("\N{NO-BREAK SPACE}", " ")
        for k, titles in sorted(chosen_by.items())
    ]
    rule = (
        "An index gives its votes to its first choice, half as many to its second, and so on.\n"
        "A k's support is its share of the most that it could get. The best k has the most support."
    )
    return "\n".join(["Each index's choice, with its votes:", *lines, rule])


def _verdict(summary: Summary, leading: list[str]) -> str:
    from dkm.selection.consensus import verdict

    headline = verdict(summary)
    if summary["has_clusters"] is False:
        headline += f". The stored labels are those of k={summary['best_k']}."
    if leading:
        headline = f"{headline.removesuffix('.')}. But see the caution above."
    return "\n".join([headline, *(line for line in summary["cautions"] if line not in leading)])
