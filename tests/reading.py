"""Read a source as the engine does."""

import itertools
import pickle

import cloudpickle
import numpy as np
import scipy.sparse


def read_all(source, step=None):
    """Every row as a dense array, with NaN in rows of nodata, and the weights or None.

    With a `step`, reads boxes of that side, each from a restricted source that has been pickled.
    """
    rows = np.empty((*source.shape, source.n_features))
    weights = np.empty(source.shape)
    axes = [
        [slice(a, min(a + (step or n), n)) for a in range(0, n, step or n)] for n in source.shape
    ]
    for box in itertools.product(*axes):
        reader = source
        if step:
            reader = source.restrict(box)
            results = {key: future.result() for key, future in reader.dependencies().items()}
            reader = pickle.loads(cloudpickle.dumps(reader)).resolve(results)
        values = reader.read(box)
        assert scipy.sparse.issparse(values.rows) == source.sparse
        assert values.rows.dtype == source.dtype
        assert source.dtype.isnative
        assert values.rows.has_canonical_format if source.sparse else values.rows.flags.c_contiguous
        block = (values.rows.toarray() if source.sparse else values.rows).astype(np.float64)
        if values.nodata is not None:
            block[values.nodata] = np.nan
        rows[box] = block.reshape(rows[box].shape)
        if source.weighted:
            weights[box] = values.weights.reshape(weights[box].shape)
    return rows.reshape(-1, source.n_features), weights.ravel() if source.weighted else None


def assert_reads(source, expected, weights=None):
    """The source holds these rows, whether read whole or by workers in small boxes."""
    expected = np.asarray(expected, np.float64).reshape(-1, np.shape(expected)[-1])
    expected = np.where(np.isnan(expected).any(axis=1, keepdims=True), np.nan, expected)
    for step in (None, max(source.shape) // 3 + 1):
        rows, found = read_all(source, step)
        rows[np.isnan(rows).any(axis=1)] = np.nan
        np.testing.assert_array_equal(rows, expected)
        np.testing.assert_array_equal(found, None if weights is None else np.ravel(weights))
