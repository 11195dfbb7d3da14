"""Boxes, the rectangular parts of an N-D array, and how they meet its chunks."""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence

# One slice per axis, with explicit starts and stops.
Box = tuple[slice, ...]

# Where the chunks of each axis start: a `range` if they are regular. An axis that can be cut
# anywhere has a step of one.
Starts = tuple[Sequence[int], ...]


def whole(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def extent(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def within(inner: Box, outer: Box) -> Box:
    """`inner`, measured from the corner of `outer`."""
    return tuple(
        slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True)
    )


def regular_starts(shape: Sequence[int], chunk: Sequence[int]) -> Starts:
    return tuple(range(0, size, max(1, step)) for size, step in zip(shape, chunk, strict=True))


def chunk_sizes(starts: Sequence[int], size: int) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in itertools.pairwise([*starts, size]))


def touched(starts: Sequence[int], part: slice) -> range:
    """The numbers of the chunks that hold a part of an axis."""
    return range(max(0, bisect_right(starts, part.start) - 1), bisect_left(starts, part.stop))


def pieces(box: Box, starts: Starts) -> Iterator[tuple[tuple[int, ...], Box]]:
    """Each chunk that a box touches: its number along each axis, and the part of the box in it."""
    axes = [
        [(n, _clip(edges, n, n + 1, part)) for n in touched(edges, part)]
        for part, edges in zip(box, starts, strict=True)
    ]
    for found in itertools.product(*axes):
        yield tuple(n for n, _ in found), tuple(part for _, part in found)


def split_box(box: Box, starts: Starts, cells: int) -> Iterator[Box]:
    """Cut a box along chunk edges into boxes of about `cells` cells, or of one chunk if more."""
    if math.prod(extent(box)) <= cells:
        yield box
        return
    spans = [touched(edges, part) for part, edges in zip(box, starts, strict=True)]
    sizes = [size / len(span) for size, span in zip(extent(box), spans, strict=True)]
    room = cells / math.prod(sizes)
    axes = []
    for part, edges, span in reversed(list(zip(box, starts, spans, strict=True))):
        step = min(len(span), max(1, int(room)))
        room /= step
        axes.append([_clip(edges, n, n + step, part) for n in span[::step]])
    yield from itertools.product(*reversed(axes))


def split_in_order(shape: Sequence[int], cells: int) -> Iterator[Box]:
    """Cut an array into boxes of at most `cells` consecutive cells, in C order."""
    return split_box(whole(shape), tuple(map(range, shape)), cells)


def split_span(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """The few boxes that hold just the cells from `start` to `stop`, in C order."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < stop:
        axis = next(
            a for a, step in enumerate(strides) if not start % step and step <= stop - start
        )
        *outer, at = (start // strides[a] % shape[a] for a in range(axis + 1))
        count = min(shape[axis] - at, (stop - start) // strides[axis])
        yield *(slice(n, n + 1) for n in outer), slice(at, at + count), *whole(shape[axis + 1 :])
        start += count * strides[axis]


def _clip(starts: Sequence[int], first: int, last: int, part: slice) -> slice:
    stop = min(starts[last], part.stop) if last < len(starts) else part.stop
    return slice(max(starts[first], part.start), stop)
