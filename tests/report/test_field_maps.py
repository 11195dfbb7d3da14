import numpy as np
import pandas as pd
import pytest
import xarray as xr
from fitting import blobs, fit

from dkm.errors import InputError
from dkm.report import report_html
from dkm.selection.units import units_cautions


def fields():
    values = blobs(90, 24, 3).reshape(-1, 4, 6)
    values[:, 0, :2] = np.nan
    grid = {"lat": [10.0, 20, 30, 40], "lon": np.arange(6.0)}
    return xr.DataArray(values, grid, ("time", "lat", "lon"))


def drawn(figure):
    return [image.get_array().filled(np.nan) for axes in figure.axes for image in axes.images]


def test_centres_are_drawn_with_north_up():
    model = fit(fields(), 3, feature_dim="lon,lat")
    figure = model.plot("fields")
    np.testing.assert_array_equal(
        drawn(figure), model.cluster_centers_.reshape(3, 6, 4).swapaxes(1, 2)
    )
    assert figure.axes[0].get_ylim() == (5, 45)
    assert figure.axes[0].images[0].get_extent() == [-0.5, 5.5, 45, 5]
    with pytest.raises(InputError, match="does not apply"):
        model.plot("anomalies")


def test_a_shared_pattern_is_taken_out_of_each_variable():
    data = xr.Dataset({"t": fields() + 280, "p": 1000 * fields()})
    model = fit(data, 3, feature_dim="lat,lon")
    (caution,) = units_cautions(model.result_.fit.model, model.result_.clusters, False)
    assert "Units decide these clusters: p holds" in caution
    model = fit(data.assign(p=fields() + 1000), 3, feature_dim="lat,lon")
    centers = model.cluster_centers_.reshape(3, 2, 4, 6).swapaxes(0, 1)
    means = np.array([data.t.mean("time"), fields().mean("time") + 1000])[:, None]
    np.testing.assert_allclose(drawn(model.plot("anomalies")), (centers - means).reshape(6, 4, 6))


def test_features_keep_their_names_beside_one_that_is_left_out():
    frame = pd.DataFrame(blobs(90, 3, 2), columns=["gone", "b", "c"]).assign(gone=np.nan)
    model = fit(frame, 2, missing="mean", columns=list(frame))
    axes = model.plot("centers").axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["b", "c"]
    assert "nan" not in [text.get_text() for text in axes.texts]
    assert "NaN in the centres: &#39;gone&#39;" in report_html(model)
