"""Each row's cluster, for the algorithms whose labels do not follow from their centres."""

import mmap
import tempfile

import numpy as np

from dkm.storage.checkpoints import let_go

MOST_IN_HAND = 1 << 25  # rows


class Memberships:
    """Many labels live in a temporary file, of which only the part in hand takes up memory."""

    def __init__(self, n: int, dtype: np.dtype) -> None:
        if n <= MOST_IN_HAND:
            self.labels = np.zeros(n, dtype)
            return
        with tempfile.TemporaryFile() as file:
            file.truncate(n * dtype.itemsize)
            self.labels = np.frombuffer(mmap.mmap(file.fileno(), 0), dtype)

    @classmethod
    def copy_of(cls, labels: np.ndarray) -> "Memberships":
        copy = cls(len(labels), labels.dtype)
        for span in copy.spans():
            copy.write(slice(span.start, span.stop), labels[span.start : span.stop])
            let_go(labels)
        return copy

    def spans(self) -> list[range]:
        n = len(self.labels)
        return [range(first, min(n, first + MOST_IN_HAND)) for first in range(0, n, MOST_IN_HAND)]

    def read(self, span: range) -> np.ndarray:
        return self.labels[span.start : span.stop]

    def write(self, where: np.ndarray | slice, labels: np.ndarray) -> None:
        self.labels[where] = labels
        let_go(self.labels)
