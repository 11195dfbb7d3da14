"""Stored jobs with --normalize, --log1p and --pca."""

import re
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from command_line import dkm, refusal, summary_of
from fitting import blobs
from numpy.testing import assert_allclose

from dkm import KMeans, load_model
from dkm.jobs.fit import StoredFit
from dkm.selection.units import units_cautions

STEPS = ["--normalize", "1e4", "--log1p", "--pca", "3"]
FIT = ["fit", "cells.h5ad", "-k", "3", "-o", "out.zarr"]


@pytest.fixture(autouse=True)
def counts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = np.random.default_rng(0).poisson(np.exp(blobs(300, 12, 3) / 3)).astype(np.float32)
    cells = anndata.AnnData(scipy.sparse.csr_matrix(values))
    cells.var_names = [f"gene {letter}" for letter in "abcdefghijkl"]
    cells.write_h5ad("cells.h5ad")
    cells[:, ::-1].copy().write_h5ad("reversed.h5ad")
    return values


def forbid_finding_components(monkeypatch):
    monkeypatch.delattr("dkm.engine.components.with_components")


def test_the_result_and_its_outputs(counts, monkeypatch):
    summary = summary_of(*FIT, *STEPS)
    model = KMeans(3, normalize=1e4, log1p=True, pca=3, random_state=0).fit(counts)
    result = xr.open_zarr("out.zarr")
    assert result.attrs["format_version"] == 2
    assert np.array_equal(result.centers, model.cluster_centers_)
    assert (summary["inertia"], summary["n_features"]) == (model.inertia_, 12)
    assert summary["components"]["variances"] == model.explained_variance_.tolist()
    assert summary["store_reads"] == 3 and result.spread.dims == ("cluster", "component")

    forbid_finding_components(monkeypatch)
    extras = ["--distances", "--grouped", "rows", "--centers", "c.csv", "--report", "r.html"]
    assert "Components  3, with" in dkm(*FIT, *STEPS, *extras)[0]
    distances = xr.open_zarr("out.zarr").distances
    assert_allclose(distances, model.transform(counts).min(axis=1), 1e-6)
    assert_allclose(pd.read_csv("c.csv"), model.cluster_centers_, 1e-13)
    dkm("predict", "out.zarr", "reversed.h5ad", "-o", "new.zarr", "--grouped", "new")
    assert xr.open_zarr("new.zarr").labels.values.tolist() == model.labels_.tolist()
    for folder in ("rows", "new"):
        grouped = pd.read_parquet(folder)
        rows = grouped.iloc[:, 0].astype(int).to_numpy()
        assert np.array_equal(np.stack(grouped.features), counts[rows])
        assert_allclose(grouped.distance, distances[rows], 1e-6)


def test_a_resumed_job_keeps_its_components(monkeypatch):
    dkm(*FIT[:-1], "whole.zarr", *STEPS, "--whiten")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StoredFit, "_label", lambda *_: 1 / 0)
        dkm(*FIT, *STEPS, "--whiten", status=1)
    forbid_finding_components(monkeypatch)
    assert summary_of(*FIT, *STEPS, "--whiten")["resumed_from"] is not None
    resumed, whole = load_model("out.zarr"), load_model("whole.zarr")
    assert np.array_equal(resumed.cluster_centers_, whole.cluster_centers_)
    assert resumed.inertia_ == whole.inertia_


@pytest.mark.parametrize("option", [["--pca", "3"], ["--log1p"], ["--normalize", "1"]])
def test_an_option_makes_another_job(option):
    dkm(*FIT)
    assert xr.open_zarr("out.zarr").attrs["format_version"] == 1
    assert f"{option[0]} was unset" in refusal(*FIT, *option)
    dkm(*FIT, *option, "--overwrite")
    assert "is now unset" in refusal(*FIT)


def test_a_refit_starts_in_the_same_units():
    first = summary_of(*FIT, *STEPS, "--tol", "0")
    again = ["fit", "reversed.h5ad", "-k", "3", "--init", "out.zarr", "-o", "again.zarr"]
    assert "--normalize 10000.0 --log1p" in refusal(*again)
    second = summary_of(*again, *STEPS)
    assert second["counts"] == first["counts"] and second["drift"]["max"] < 1e-12


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_sweep_and_its_report(count):
    steps = [*STEPS[:-1], count, "--scale", "standardize"]
    dkm("sweep", "cells.h5ad", "-k", "2:4", "-o", "out.zarr", *steps, "--report", "r.html")
    page = Path("r.html").read_text()
    assert re.search(r"(high|low)\b.{0,40}gene [a-l]", page, re.DOTALL) and "their variance" in page
    assert load_model("out.zarr", 4).components_.shape == (count, 12)
    assert load_model("out.zarr", 4).cluster_centers_.shape == (4, 12)


def test_components_do_not_hide_that_units_decide():
    rows = np.random.default_rng(0).normal(size=(200, 3)) * [1, 1000, 2]
    frame = pd.DataFrame(rows, columns=["length", "mass", "depth"])
    for scale in (None, "standardize"):
        result = KMeans(3, pca=2, scale=scale, random_state=0).fit(frame).result_
        said = " ".join(units_cautions(result.fit.model, result.clusters, False))
        assert ("mass holds" in said) == (scale is None)


def test_fields_with_gaps(counts):
    values = np.where(np.random.default_rng(0).random(counts.shape) < 0.05, np.nan, counts)
    values[:, 5] = np.nan
    xr.Dataset({"z": (("time", "lat", "lon"), values.reshape(-1, 3, 4))}).to_netcdf("z.nc")
    words = ["--feature-dim", "lat,lon", "--missing", "mean", "--log1p", "--pca", "3"]
    summary = summary_of("fit", "z.nc", "-k", "3", "-o", "out.zarr", *words, "--report", "r.html")
    used = np.delete(values, 5, axis=1).astype(float)
    assert summary["n_filled"] == np.isnan(used).sum()
    filled = np.log1p(np.where(np.isnan(used), np.nanmean(used, axis=0), used))
    result, model = xr.open_zarr("out.zarr"), load_model("out.zarr")
    means = [filled[result.labels == j].mean(axis=0) for j in range(3)]
    assert_allclose(result.centers.values.reshape(3, 12), np.insert(means, 5, np.nan, axis=1))
    assert model.components_.shape == (3, 12) and not model.components_[:, 5].any()
    assert np.array_equal(model.predict("z.nc").compute(), result.labels.values)
