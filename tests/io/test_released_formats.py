"""What a release stored must open in every later one. The fixtures are never regenerated."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.base import clone

import gpuscale as gs
from tests.io.samples import CASES, NARROW_CASES, PEOPLE

VERSION_1 = Path(__file__).parent / "version_1"
STORED = CASES | NARROW_CASES


def opened(name, suffix):
    path = VERSION_1 / f"{name}.{suffix}"
    return gs.load(path) if suffix == "json" else pickle.loads(path.read_bytes())


def assert_recorded(name, Z):
    recorded = np.loadtxt(VERSION_1 / f"{name}.csv", delimiter=",")
    tolerance = 1e-12 if name in CASES else 2e-6
    assert_allclose(Z, recorded, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("suffix", ["json", "pickle"])
@pytest.mark.parametrize("name", STORED)
def test_stored_scalers_open_whole(name, suffix, tmp_path):
    unfitted, X = STORED[name]
    scaler = opened(name, suffix)
    assert scaler.get_params() == unfitted.get_params()
    assert_recorded(name, scaler.transform(X))
    assert_recorded(name, scaler.to_torch()(torch.tensor(X)))
    scaler.save(tmp_path / "again.json")
    assert_recorded(name, gs.load(tmp_path / "again.json").transform(X))


@pytest.mark.parametrize("suffix", ["json", "pickle"])
@pytest.mark.parametrize("name", ["standard", "min_max", "max_abs", "standard_float32"])
def test_stored_fits_carry_on(name, suffix):
    unfitted, X = STORED[name]
    whole = clone(unfitted).fit(np.concatenate([X, X[:3]]))
    assert_allclose(opened(name, suffix).partial_fit(X[:3]).scale_, whole.scale_, rtol=1e-12)


@pytest.mark.parametrize("fitted", [False, True])
@pytest.mark.parametrize("name", STORED)
def test_checkpoints_load(name, fitted):
    unfitted, X = STORED[name]
    layer = (clone(unfitted).fit(X[::-1] / 2) if fitted else clone(unfitted)).to_torch()
    layer.load_state_dict(torch.load(VERSION_1 / f"{name}.pt"))
    assert_recorded(name, layer(torch.tensor(X)))


@pytest.mark.parametrize("suffix", ["json", "pickle"])
def test_columns_in_another_order_keep_their_statistics(suffix):
    recorded = pd.read_csv(VERSION_1 / "by_name.csv", dtype=float)
    pd.testing.assert_frame_equal(opened("by_name", suffix).transform(PEOPLE), recorded)


def test_checkpoint_of_chosen_columns_scales_those_columns():
    layer = gs.StandardScaler().to_torch()
    layer.load_state_dict(torch.load(VERSION_1 / "by_name.pt"))
    recorded = pd.read_csv(VERSION_1 / "by_name.csv")[["pay", "age"]]
    assert_allclose(layer(torch.tensor(np.c_[PEOPLE.pay, PEOPLE.age])), recorded, rtol=1e-12)
