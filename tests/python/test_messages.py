"""Errors in Python name parameters, not the command line's flags."""

import re

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from synthetic import three_groups

from dkm import InputError, KMeans, k_means, kmeans_plusplus, sweep
from dkm.settings import in_python

ROWS = three_groups()
FRAME = pd.DataFrame(abs(ROWS), columns=["a", "b", "c"])
GAPS = np.where(np.arange(600)[:, None] % 3 == [0, 9, 9], np.nan, ROWS)


def fitted(**parameters):
    return KMeans(3, random_state=0, **parameters).fit(FRAME)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: fitted(pca=7), "pca=7 asks"),
        (lambda: k_means(ROWS, 3, size_max=10), "size_max=10 cannot be met"),
        (lambda: sweep(ROWS, [2, 3], whiten=True), "whiten=True rescales the components of `pca`."),
        (lambda: KMeans.from_centers(ROWS[:3], size_min=1, metric="manhattan"), "`size_min` and"),
        (lambda: KMeans(3, missing="skip", max_skipped=1).partial_fit(GAPS), 'missing="mean", or'),
        (lambda: kmeans_plusplus(FRAME.assign(x=[[1]] * 600, y=[[1]] * 600), 3), "with `columns`:"),
        (lambda: fitted().predict(FRAME.add_prefix("x")), 'use match="position".'),
        (lambda: fitted().nearest(FRAME.add_prefix("x"), 2), 'use match="position".'),
        (lambda: fitted(log1p=True).score(-FRAME), "log1p=True cannot"),
        (lambda: fitted(normalize=1).transform(-FRAME), "`normalize` cannot"),
        (lambda: fitted(log1p=True).predict(da.from_array(-FRAME.values)).compute(), "log1p=True"),
    ],
)
def test_errors(call, words):
    with pytest.raises(InputError, match=re.escape(words)) as raised:
        call()
    assert "--" not in repr(raised.value)


@pytest.mark.parametrize("make", [fitted, lambda: sweep(ROWS, [2, 3])])
def test_a_report_that_is_in_the_way(make, tmp_path):
    KMeans(2).fit(ROWS).report(tmp_path / "report.html")
    with pytest.raises(InputError, match="Add overwrite=True to"):
        make().report(tmp_path / "report.html")


def test_the_users_own_text_stays():
    text = "Column '--pca' of /data/run--seed is --unknown."
    assert in_python(f"{text} --seed was 1.") == f"{text} `random_state` was 1."
