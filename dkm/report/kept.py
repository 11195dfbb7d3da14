"""What the report says about the kept columns: typical texts, and categories by cluster."""

from typing import NamedTuple

import numpy as np

from dkm.storage.kept_summary import KeptSummary

MOST_COLUMNS = 4  # of categories
MOST_VALUES = 20  # across a table


class CrossTable(NamedTuple):
    name: str
    values: list[str]
    n_others: int  # the values that share one more column
    rows: list[tuple[int, list[int]]]  # each cluster's number and counts
    purity: (
        float  # the share of the listed clusters' rows that have their cluster's commonest value
    )
    chance: float  # that share with all rows in one cluster


class Kept:
    def __init__(self, summary: KeptSummary | None) -> None:
        clusters, texts, categories = summary or ([], {}, {})
        self.n_clusters = len(clusters)
        self._places = {cluster: place for place, cluster in enumerate(clusters)}
        self.categories = dict(list(categories.items())[:MOST_COLUMNS])
        # The longest texts say most: a passage, rather than its key.
        self.text_name = max(texts, key=lambda name: len(str(texts[name])), default=None)
        self._texts = texts[self.text_name] if self.text_name is not None else None

    def texts(self, cluster: int) -> list[str]:
        return self._texts[self._places[cluster]] if self._texts else []

    def commonest(self, name: str, cluster: int) -> tuple[str, float] | None:
        values, counts = self.categories[name]
        own = counts[self._places[cluster]]
        return (values[int(np.argmax(own))], max(own) / sum(own)) if any(own) else None

    def cross_tables(self, clusters: np.ndarray) -> list[CrossTable]:
        return [self._cross_table(name, clusters.tolist()) for name in self.categories]

    def _cross_table(self, name: str, clusters: list[int]) -> CrossTable:
        values, everywhere = self.categories[name].values, np.array(self.categories[name].counts)
        counts = everywhere[[self._places[cluster] for cluster in clusters]]
        # Values that lead a cluster come first, so that they are not lost among the others.
        leading = np.isin(np.arange(len(values)), counts.argmax(axis=1))
        shown = np.sort(np.lexsort((-counts.sum(axis=0), ~leading))[:MOST_VALUES])
        cells = counts[:, shown]
        if n_others := len(values) - len(shown):
            cells = np.column_stack([cells, counts.sum(axis=1) - cells.sum(axis=1)])
        return CrossTable(
            name,
            [values[place] for place in shown],
            n_others,
            list(zip(clusters, cells.tolist(), strict=True)),
            everywhere.max(axis=1).sum() / everywhere.sum(),
            everywhere.sum(axis=0).max() / everywhere.sum(),
        )
