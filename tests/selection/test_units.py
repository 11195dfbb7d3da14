"""A word when a column decides the clusters by its unit, and none when features share one."""

import json

import numpy as np
import pandas as pd
import pytest
import xarray
from command_line import dkm

from dkm import KMeans, sweep
from dkm.report import report_html


def cautions(rows, k=3, **options):
    return KMeans(k, random_state=0, **options).fit(rows).result_.summary["cautions"]


def people(n_rows=300):
    rng = np.random.default_rng(0)
    columns = {"age": rng.normal(40, 10, n_rows), "height": rng.normal(1.7, 0.1, n_rows)}
    return pd.DataFrame(columns | {"income": rng.normal(3e4, 200, n_rows), "year": 2020.1})


def test_the_summary_the_sweep_and_the_report_lead_with_the_column_and_the_remedy(tmp_path):
    (frame := people()).to_csv(table := tmp_path / "people.csv", index=False)
    share = frame["income"].var() / frame.var().sum()
    for command, k in (("fit", 3), ("sweep", "2:4")):
        text, _ = dkm(command, table, "-k", k, "-o", tmp_path / command)
        first = text.splitlines()[0]
        assert f"income holds {share:.1%}" in first and "--scale standardize" in first
        page = report_html(tmp_path / command).partition("<body>")[2]
        assert page.count("income holds") == 1
        assert page.index("income holds") < min(page.index("explained"), page.index("<figure"))
    assert "income holds" in sweep(frame, "2:4").cautions[0]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"scale": "center"}, True),
        ({"metric": "manhattan"}, True),
        ({"pca": 2}, True),
        ({"scale": "standardize"}, False),
        ({"pca": 2, "scale": "standardize"}, False),
        ({"pca": 2, "whiten": True}, False),
        ({"metric": "cosine"}, False),
    ],
)
def test_it_depends_on_the_method(options, said):
    assert bool(cautions(people(), **options)) == said


def test_several_columns_an_array_and_a_column_beside_a_list():
    frame, rng = people(), np.random.default_rng(1)
    assert "rent and income hold" in cautions(frame.assign(rent=rng.normal(0, 300, 300)))[0]
    assert "feature 2 holds" in cautions(frame.to_numpy())[0]
    frame = pd.DataFrame({"emb": list(rng.normal(size=(300, 50))), "tokens": frame["income"]})
    assert "tokens holds" in cautions(frame, columns=["emb", "tokens"])[0]


def test_features_that_share_a_unit_may_differ_in_spread():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(400, 64)) * np.append(200, np.ones(63))
    image = xarray.DataArray(rows[:, :4].reshape(20, 20, 4), dims=("y", "x", "band"))
    line = rng.normal(size=(400, 3)) + np.outer(rng.integers(3, size=400), [100, 0, 0])
    assert not cautions(rows) and not cautions(image, feature_dim="band")
    assert not cautions(pd.DataFrame({"emb": list(rows[:, :8])}))
    assert not cautions(pd.DataFrame(rows).add_prefix("dim_"))
    assert not cautions(pd.DataFrame(line, columns=["east", "north", "up"]))
    assert not any("Units" in caution for caution in sweep(line, "2:5").cautions)


def test_public_tables(shared):
    found = {}
    for name, about in json.loads((shared / "data/datasets.json").read_text()).items():
        rows = pd.read_csv(shared / "data" / about["file"])[about["features"]].dropna()
        if said := cautions(rows[:: 1 + len(rows) // 2_000], init="forgy"):
            found[name] = said[0].split()[4].rstrip(",")
    named = {"penguins": "body_mass_g", "wine": "proline", "usarrests": "Assault"}
    assert named.items() <= found.items()
    assert found.keys() == {*named, "faithful", "heart", "page_blocks", "bavaria1"}
