"""Open data for a fitted model the way its training data was opened."""

import dataclasses
from itertools import combinations
from typing import Any

from dkm.errors import InputError
from dkm.readers import open_source
from dkm.readers.options import FeatureError
from dkm.settings import Settings
from dkm.source import Source
from dkm.storage.result import Result


def open_for_model(data: Any, settings: Settings, trained: Result, **options: Any) -> Source:
    """The fit's nodata value holds, unless `settings` has one.

    Its feature dimension, ID column and variable hold too, where the new data has them.
    """
    earlier = trained.settings
    if settings.nodata is None and earlier["nodata"] is not None:
        settings = dataclasses.replace(settings, nodata=earlier["nodata"])
    names = ["feature_dim", "id_column"]
    columns, features = earlier["columns"], trained.fit.model.feature_names
    if columns and len(columns) == 1 and earlier["feature_dim"] is not None and features:
        names += [] if columns[0] in features else ["columns"]  # one variable held the features
    names = [n for n in names if getattr(settings, n) is None and earlier[n] is not None]
    subsets = [some for size in range(len(names), -1, -1) for some in combinations(names, size)]
    by_number = isinstance(earlier["feature_dim"], int)
    mismatch: InputError | None = None
    for some in subsets:
        if mismatch and "feature_dim" in set(names) - set(some) and not by_number:
            continue  # the data has that dimension, and no other may stand in for it
        inherited = {name: earlier[name] for name in some}
        try:
            source = _open(data, dataclasses.replace(settings, **inherited), trained, options)
        except FeatureError as error:
            mismatch = mismatch or error
        except InputError as error:
            failure = error  # the last attempt is what the user asked for
        else:
            if not (by_number and "feature_dim" in some) or len(source.shape) == len(trained.dims):
                return source
            source.close()
    raise mismatch or failure


def _open(data: Any, settings: Settings, trained: Result, options: dict[str, Any]) -> Source:
    model = trained.fit.model
    # Bands are numbered from 1, and must not be taken for an array's positions.
    numbered = model.feature_names == tuple(str(n + 1) for n in range(model.centers.shape[1]))
    picked = bool(settings.columns or trained.settings["columns"]) or not numbered
    source = open_source(data, settings, features=model.feature_names, picked=picked, **options)
    expected = model.centers.shape[1]
    if source.n_features == expected:
        return source
    source.close()
    has = f"has {source.n_features} features"
    if location := source.description.location:
        raise FeatureError(f"{location} {has}, but the model has {expected}.")
    # scikit-learn's checks look for these very words.
    raise FeatureError(f"X {has}, but KMeans is expecting {expected} features as input.")
