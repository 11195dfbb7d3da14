"""A pytest plugin that puts dkm in the place of scikit-learn's or dask-ml's k-means.

Their tests then run as they are. Those that cannot apply are listed here, by a pattern for their
names, with the reason.
"""

import re

import pytest

import dkm

# These never reach dkm, and are left out.
NOT_OF_KMEANS = {
    "(?i)minibatch": "MiniBatchKMeans has no counterpart: sample= and partial_fit replace it",
    "test_(relocate_empty_clusters|euclidean_distance|inertia|is_same_clustering)$": (
        "calls a private kernel of scikit-learn's"
    ),
    "test_(row_norms|invalid_init)$": "calls a helper of dask-ml's",
}
# These must fail. Each is a row of the table in docs/migrating.md, or uses a private method.
DIFFERENT = {
    "test_sample_weight_(init|zero)$": "calls the private _init_centroids",
    "test_kmeans_verbose$": "looks for scikit-learn's own lines on stdout",
    "test_kmeans_relocated_clusters$": "counts iterations: a refill here moves no other centre",
    "test_score_max_iter$": "the default start has converged, so iterations cannot improve it",
    "test_warning_elkan_1_cluster$": "dkm has no slower case to warn of",
    "test_(float_precision|dtypes)$": "dkm's centres are float64, which its exact labels need",
    "test_(kmeans_warns_less_centers_than_unique_points|relocating_with_duplicates|dataframes)$": (
        "dkm refuses a k above the number of distinct rows"
    ),
    "test_check_estimator$": "two checks cut 4 distinct rows in 8: see test_estimator.py",
}


class KMeans(dkm.KMeans):
    @property
    def _n_init(self):
        """Where scikit-learn's tests look for the number of starts."""
        return self.result_.settings["n_init"]


def pytest_addoption(parser):
    parser.addoption("--peer", choices=["sklearn", "dask_ml"])


def pytest_configure(config):
    if config.getoption("peer") == "sklearn":
        import sklearn.cluster as peer

        peer.k_means, peer.kmeans_plusplus = dkm.k_means, dkm.kmeans_plusplus
    else:
        import dask_ml.cluster as peer
        from dask_ml import utils

        # It compares the names of the fitted attributes too, and dkm has more.
        compare, more = utils.assert_estimator_equal, ["converged_", "result_"]
        utils.assert_estimator_equal = lambda a, b, exclude: compare(a, b, [*exclude, *more])
    peer.KMeans = KMeans


def _reason(item, reasons):
    names = item.originalname, item.name
    found = (why for pattern, why in reasons.items() if any(re.search(pattern, n) for n in names))
    return next(found, None)


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if _reason(item, NOT_OF_KMEANS)])
    items[:] = [item for item in items if not _reason(item, NOT_OF_KMEANS)]
    for item in items:
        if reason := _reason(item, DIFFERENT):
            item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
