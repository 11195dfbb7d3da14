"""Sum up the kept columns by cluster, and add that to a finished result for its report."""

from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import zarr

from dkm.boxes import whole
from dkm.selection import standouts
from dkm.source import Column, Source
from dkm.storage.arrays import get_array
from dkm.storage.kept_summary import PATH, Categories, KeptSummary, read_kept, write_kept
from dkm.storage.label_table import RowReader
from dkm.storage.result import Result
from dkm.storage.result_reading import read_result
from dkm.storage.workspace import Workspace

MOST_CATEGORIES = 256
MOST_LETTERS = 200
NAME_LETTERS = 50  # longer values, on average, are passages even if they repeat
TYPICAL_ROWS = 3
MISSING = "(missing)"
_READ_ROWS = 2**20  # of labels, for all models together


def add_kept_summary(workspace: Workspace, source: Source) -> None:
    """For each model of a sweep too. Kept values are no part of a job, so they are read anew."""
    columns = {name: column for name, column in source.kept.items() if _is_telling(column.type)}
    if not columns:
        return
    summary: Any = workspace.output.open_group().attrs["summary"]
    ks = [each["k"] for each in summary.get("results", ())]
    models = [_Listed(read_result(workspace.output.url, k)) for k in (*ks, None)]
    for name, column in columns.items():
        _add_column(name, column, source.shape, models)
    if changed := [model for model in models if read_kept(model.group) != model.summary]:
        draft = workspace.new_path("draft")
        written = draft.open_group("w-")
        for model in changed:
            part = model.group.path
            write_kept(written.create_group(part) if part else written, model.summary)
        workspace.attach(draft, [f"{model.group.path}/{PATH}".lstrip("/") for model in changed])


def _is_telling(kind: pa.DataType) -> bool:
    return kind == pa.string() or pa.types.is_integer(kind) or pa.types.is_boolean(kind)


class _Listed:
    """The clusters of one model that a report lists."""

    def __init__(self, result: Result) -> None:
        group, clusters = cast(zarr.Group, result.group), result.clusters
        numbers = standouts.listed(clusters, result.fit.model.space.metric)
        self.group, self.summary = group, KeptSummary(numbers.tolist(), {}, {})
        self.typical = clusters.exemplars[numbers, :TYPICAL_ROWS]
        # The last place takes the other clusters, and the last label is a skipped row's -1.
        self.places = np.full(len(clusters.counts) + 1, len(numbers), np.int32)
        self.places[numbers] = np.arange(len(numbers))


def _add_column(name: str, column: Column, shape: tuple[int, ...], models: list[_Listed]) -> None:
    """A column with few values is one of categories. Other text stands for its rows."""
    wanted = np.unique(np.concatenate([model.typical.ravel() for model in models]))
    texts: dict[int, str] = {}
    table: _CrossTable | None = _CrossTable(models)
    start = 0
    for batch in column.batches(whole(shape)):
        if table and not table.add(batch):
            table = None
        if column.type == pa.string():
            rows = wanted[slice(*np.searchsorted(wanted, (start, start + len(batch))))]
            cut = pc.utf8_slice_codeunits(batch.take(rows - start), 0, MOST_LETTERS + 1)
            texts |= zip(rows.tolist(), map(_shown, cut.to_pylist()), strict=True)
        elif table is None:
            return
        start += len(batch)
    values = [str(value) for value in table.codes] if table else []
    repeats = 2 * len(values) <= start and sum(map(len, values)) <= NAME_LETTERS * len(values)
    for n, model in enumerate(models):
        if table and repeats:
            model.summary.categories[name] = table.categories(n)
        elif texts:
            typical = model.typical.tolist()
            model.summary.texts[name] = [[texts[r] for r in rows if r >= 0] for rows in typical]


def _shown(value: Any) -> str:
    text = MISSING if value in (None, "") else str(value)
    return text if len(text) <= MOST_LETTERS else f"{text[:MOST_LETTERS]}…"


class _CrossTable:
    """Counts rows by cluster and value, as long as the values are few."""

    def __init__(self, models: list[_Listed]) -> None:
        self.models = models
        self.codes: dict[Any, int] = {}
        rows = _READ_ROWS // len(models)
        self.labels = [RowReader(get_array(model.group, "labels"), rows) for model in models]
        self.counts = [np.zeros((len(m.typical) + 1, MOST_CATEGORIES), np.int64) for m in models]

    def add(self, batch: pa.Array) -> bool:
        """False once there are too many values."""
        encoded = pc.dictionary_encode(batch, null_encoding="encode")
        values = encoded.dictionary[: MOST_CATEGORIES + 1].to_pylist()
        known = [self.codes.setdefault(None if v == "" else v, len(self.codes)) for v in values]
        if len(self.codes) > MOST_CATEGORIES or len(encoded.dictionary) > len(values):
            return False
        codes = np.array(known, int)[encoded.indices.to_numpy()]
        for model, labels, counts in zip(self.models, self.labels, self.counts, strict=True):
            cells = model.places[labels.take(len(batch))] * MOST_CATEGORIES + codes
            np.add.at(counts.reshape(-1), cells, 1)
        return True

    def categories(self, model: int) -> Categories:
        counts, values = self.counts[model][:-1], [_shown(value) for value in self.codes]
        totals = counts.sum(axis=0)
        order = sorted(np.flatnonzero(totals), key=lambda code: (-totals[code], values[code]))
        return Categories([values[code] for code in order], counts[:, order].tolist())
