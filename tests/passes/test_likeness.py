"""`predict` says when new data is unlike the fit's, and only then."""

import dask.array
import numpy as np
import pytest
from command_line import dkm, summary_of
from scipy import sparse
from stores import store

from dkm import KMeans


def groups(seed, n_rows=2_000, n_features=4):
    rng = np.random.default_rng(seed)
    return 50 + 10.0 * rng.integers(3, size=(n_rows, 1)) + rng.normal(size=(n_rows, n_features))


def warnings_of(caplog, model, rows):
    caplog.clear()
    np.asarray(model.predict(rows))
    return [record.getMessage() for record in caplog.records if "unlike" in record.getMessage()]


@pytest.mark.parametrize("options", [{}, {"scale": "standardize"}, {"metric": "manhattan"}])
@pytest.mark.parametrize(
    "form", [np.asarray, sparse.csr_array, lambda rows: dask.array.from_array(rows, (500, -1))]
)
def test_other_units_get_one_warning(caplog, options, form):
    model = KMeans(3, random_state=0, **options).fit(groups(0))
    assert warnings_of(caplog, model, form(groups(1))) == []
    for rows in (40 * groups(1), groups(1) / 40, groups(1) + 100, 40 * groups(1)[:1]):
        assert len(warnings_of(caplog, model, form(rows))) == 1


def test_the_warning_has_the_share_and_the_distance(caplog):
    model, rows = KMeans(3, random_state=0).fit(groups(0)), groups(1)
    rows[:100] *= 40
    usual = np.sqrt(model.inertia_ / 2_000)
    times = np.median(model.transform(rows[:100]).min(axis=1)) / usual
    (warning,) = warnings_of(caplog, model, rows)
    assert f" 5% of the rows tested lie about {round(times, -2):,.0f} times" in warning


def test_far_smaller_values_are_noticed_beside_a_dark_cluster(caplog):
    rng = np.random.default_rng(0)
    pixels = rng.choice([20, 90, 200], (4_000, 1)) + rng.normal(0, 12, (4_000, 3))
    model = KMeans(3, random_state=0).fit(pixels)
    assert "far smaller" in warnings_of(caplog, model, pixels / 40)[0]
    assert warnings_of(caplog, model, pixels[pixels.mean(axis=1) < 20]) == []


@pytest.mark.parametrize("k", [2, 40, 400])
@pytest.mark.parametrize("shape", [(1_000, 1), (1_000, 5), (1_000, 40)])
def test_like_data_gets_no_warning_whatever_its_tails(caplog, k, shape):
    rng = np.random.default_rng(0)
    for draw in (rng.normal, rng.lognormal, lambda size: rng.standard_t(3, size)):
        model = KMeans(k, init="k-means++", random_state=0).fit(draw(size=shape))
        for n_rows in (1, 30, 20_000):
            assert warnings_of(caplog, model, draw(size=(n_rows, shape[1]))) == []


def test_given_centres_have_no_rows_to_compare_with(caplog):
    assert warnings_of(caplog, KMeans.from_centers(groups(0)[:3]), 40 * groups(1)) == []


def test_the_command_line_leads_with_it_for_one_odd_tile_among_many(tmp_path):
    dkm("fit", store(tmp_path / "rows", groups(0)), "-k", 3, "-o", model := tmp_path / "fit")
    (tiles := tmp_path / "tiles").mkdir()
    for number in range(20):
        np.save(tiles / f"{number}.npy", groups(number + 1, 500))
    assert summary_of("predict", model, tiles, "-o", tmp_path / "like")["cautions"] == []
    np.save(tiles / "7.npy", 40 * groups(0, 500))
    for _ in range(2):  # and when the job is found done
        text, _ = dkm("predict", model, tiles, "-o", tmp_path / "unlike")
        assert text.startswith("Caution: This data is unlike the fit's: 5% of the rows")
