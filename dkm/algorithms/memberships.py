"""Each row's cluster, for the algorithms whose labels do not follow from their centres."""

import mmap
import tempfile

import numpy as np

MOST_IN_HAND = 1 << 25  # rows


class Memberships:
    """Many labels live in a temporary file, of which only the part in hand takes up memory."""

    def __init__(self, n: int, dtype: np.dtype) -> None:
        self._map = None
        if n <= MOST_IN_HAND:
            self.labels = np.zeros(n, dtype)
            return
        with tempfile.TemporaryFile() as file:
            file.truncate(n * dtype.itemsize)
            self._map = mmap.mmap(file.fileno(), 0)
        self.labels = np.frombuffer(self._map, dtype)

    @classmethod
    def copy_of(cls, labels: np.ndarray, source: "Memberships | None" = None) -> "Memberships":
        copy = cls(len(labels), labels.dtype)
        for span in copy.spans():
            copy.write(slice(span.start, span.stop), labels[span.start : span.stop])
            if source is not None:
                source._let_go()
        return copy

    def snapshot(self) -> np.ndarray:
        return self.copy_of(self.labels, self).labels

    def spans(self) -> list[range]:
        n = len(self.labels)
        return [range(first, min(n, first + MOST_IN_HAND)) for first in range(0, n, MOST_IN_HAND)]

    def read(self, span: range) -> np.ndarray:
        return self.labels[span.start : span.stop]

    def write(self, where: np.ndarray | slice, labels: np.ndarray) -> None:
        self.labels[where] = labels
        self._let_go()

    def _let_go(self) -> None:
        if self._map is not None:
            self._map.madvise(mmap.MADV_DONTNEED)
