"""Awkward rows, starts and ways to cut the work, for property-based tests."""

import numpy as np
from fitting import blobs
from hypothesis import strategies as st

SHAPES = {
    "blobs": lambda random, n, d: blobs(n, d, 7, random.integers(100)),
    "uniform": lambda random, n, d: random.random((n, d)) * 100,
    "tied": lambda random, n, d: random.integers(0, 4, (n, d)).astype(float),
    "decimals": lambda random, n, d: random.integers(0, 30, (n, d)) / 10,
    "sorted": lambda random, n, d: np.sort(random.normal(size=(n, d)) * 20, axis=0),
    "heavy tails": lambda random, n, d: random.standard_cauchy((n, d)).clip(-3e4, 3e4),
    "far apart": lambda random, n, d: (
        random.normal(size=(n, d)) + 3e4 * (random.random((n, 1)) < 0.5)
    ),
}


@st.composite
def problems(draw, most_rows=600, most_k=45):
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    n, d = (
        draw(st.integers(2, most_rows)),
        draw(st.sampled_from([1, 2, 3, 7, 8, 9, 17, 33, 131, 300])),
    )
    rows = SHAPES[draw(st.sampled_from(sorted(SHAPES)))](random, n, d)
    dtype = np.dtype(
        draw(st.sampled_from(["f2", "f4", "f8", "f8", "u1", "i1", "i2", "u2", "i4", "i8"]))
    )
    if dtype.kind != "f":
        rows = rows.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    rows = rows.astype(dtype)
    k = draw(st.integers(1, min(most_k, len(np.unique(rows + 0.0, axis=0)))))
    return rows, rows[random.integers(n, size=k)].astype(float)


cuts = st.fixed_dictionaries(
    {
        "block_rows": st.integers(7, 400),
        "partitions": st.integers(1, 11),
        "memory": st.sampled_from([None, "300kB", "40kB", "1kB"]),
        "scratch": st.sampled_from([None, "none"]),
    }
)
