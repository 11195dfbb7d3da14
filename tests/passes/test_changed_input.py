"""Every read is the data that the first pass checked."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from command_line import refusal
from fitting import bits, blobs, fit
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from dkm import InputError, KMeans, sweep
from dkm.kernels.base.rows import as_rows
from dkm.kernels.direct import nearest_directly
from dkm.kernels.hashes import checksum
from dkm.kernels.nearest.finder import nearest
from dkm.passes import reading
from dkm.progress import Display

ROWS = blobs(80_000, 8, 30, spread=1.0)


def shift(path):
    zarr.open_array(path)[20_000:40_000] += 5


def write_nan(path):
    zarr.open_array(path)[70_000, 3] = np.nan


def delete_a_chunk(path):
    (path / "c" / "2" / "0").unlink()


def replace_the_file(path):
    np.save(path, ROWS[::-1])


def shorten_the_file(path):
    np.save(path, ROWS[:100])


CHANGES = [shift, write_nan, delete_a_chunk, replace_the_file, shorten_the_file]


def stored(folder, change):
    if "file" in change.__name__:
        np.save(folder / "rows.npy", ROWS)
        return folder / "rows.npy"
    zarr.create_array(folder / "rows.zarr", data=ROWS, chunks=(2000, 8))
    return folder / "rows.zarr"


@pytest.mark.parametrize("scratch", [None, "none"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_during_a_fit_gives_an_error_and_no_result(tmp_path, monkeypatch, change, scratch):
    path, result = stored(tmp_path, change), tmp_path / "result.zarr"
    monkeypatch.setattr(Display, "advance", lambda _, at: at.iteration == 3 and change(path))
    job = "fit", path, "-k", 12, "--init", "forgy", "--memory", "400kB", "-o", result
    job += "--scratch", scratch or tmp_path
    assert "The input changed" in refusal(*job)
    assert not result.exists()


@pytest.mark.parametrize("change", CHANGES)
def test_lazy_labels_and_save_notice_a_change_after_the_fit(tmp_path, change):
    path = stored(tmp_path, change)
    model = KMeans(4, max_iter=3).fit(path)
    assert np.bincount(model.labels_.compute()).tolist() == model.result_.summary["counts"]
    change(path)
    with pytest.raises(InputError, match="The input changed"):
        model.labels_.compute()
    with pytest.raises(InputError, match="The input changed"):
        model.save(tmp_path / "model.zarr")
    assert not (tmp_path / "model.zarr").exists()


def test_changed_weights_are_noticed_on_workers_too(tmp_path, client):
    np.save(tmp_path / "weights.npy", np.ones(len(ROWS)))
    model = KMeans(4, max_iter=2).fit(stored(tmp_path, shift), None, tmp_path / "weights.npy")
    np.save(tmp_path / "weights.npy", np.full(len(ROWS), 2.0))
    with pytest.raises(InputError, match="The input changed"):
        model.labels_.compute()


@given(st.binary(min_size=1, max_size=700), st.data())
def test_any_flipped_bit_changes_the_checksum(content, data):
    values = np.frombuffer(content, np.uint8).copy()
    before = checksum(values)
    values[data.draw(st.integers(0, len(values) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert checksum(values) != before


@pytest.mark.parametrize("label", [nearest, nearest_directly])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_array_that_its_owner_spoils_still_gets_labels_in_range(label, form, value):
    rows = np.eye(64)
    rows[5, 5] = value
    with np.errstate(all="ignore"):
        labels = label(as_rows(form(rows)), np.eye(64)[:3].copy())
    assert set(labels) <= {0, 1, 2}


def test_a_passing_read_error_is_retried_and_a_lasting_one_raised(monkeypatch):
    monkeypatch.setattr(reading, "RETRY_SECONDS", (0, 0))
    failures = [ConnectionResetError("reset")] * 2

    def flaky(block, block_id=None):
        if block_id[0] == 3 and failures:
            raise failures.pop()
        return block

    rows = da.from_array(ROWS[:8000], chunks=(1000, 8)).map_blocks(flaky, meta=ROWS[:0])
    assert bits(fit(rows, 3)) == bits(fit(ROWS[:8000], 3))
    assert not failures
    failures += [ConnectionResetError("reset")] * 3
    with pytest.raises(ConnectionResetError):
        fit(rows, 3)


def test_the_error_for_infinity_names_the_file_and_the_id(tmp_path):
    frame = pd.DataFrame({"name": list("abcd"), "x": [1, 2, np.inf, 4], "y": [1.5, 0, 1, 0]})
    frame.to_parquet(tmp_path / "t.parquet")
    job = "fit", tmp_path / "t.parquet", "-k", 2, "--id-column", "name", "-o", tmp_path / "r.zarr"
    message = refusal(*job)
    assert "Row 2" in message and "t.parquet" in message and "Its ID is c." in message


@pytest.mark.parametrize("in_memory", [True, False])
def test_a_sweep_notices_a_change_before_it_labels(tmp_path, in_memory):
    rows, path = ROWS.copy(), stored(tmp_path, shift)
    swept = sweep(rows if in_memory else path, [2, 3], max_iter=2)
    counts = swept.model(3).result_.summary["counts"]
    assert np.bincount(np.asarray(swept.model(3).labels_)).tolist() == counts
    rows[7] += 1
    shift(path)
    with pytest.raises(InputError, match="The input changed"):
        np.asarray(swept.model(3).labels_)


def test_lazy_labels_name_the_file_that_holds_infinity(tmp_path):
    np.save(tmp_path / "new.npy", np.array([[0.0] * 8, [np.inf] * 8]))
    with pytest.raises(InputError, match=r"Row 1 .* It is in .*new\.npy"):
        fit(ROWS[:100], 2).predict(tmp_path / "new.npy").compute()
