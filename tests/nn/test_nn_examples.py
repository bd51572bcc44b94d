import re
import runpy

import numpy as np
import pytest
from sklearn.datasets import load_sample_images

from tests.scripts import ROOT, output_of


def test_the_mlp_learns_and_reloads_in_a_fresh_process():
    output = output_of("examples/mlp_regression.py")
    errors = dict(re.findall(r"^(.+): mean absolute error (.+)$", output, re.MULTILINE))
    assert float(errors["trained"]) < float(errors["the median"]) / 3
    assert errors["reloaded"] == errors["trained"]


def test_the_channel_statistics_are_the_pixels(capsys):
    pytest.importorskip("PIL")
    runpy.run_path(str(ROOT / "examples/image_channels.py"), run_name="__main__")
    rows = dict(re.findall(r"^(\D+?) {2,}(.+)$", capsys.readouterr().out, re.MULTILINE))
    pixels = np.stack(load_sample_images().images)[:, :384].reshape(-1, 3)
    expected = {
        "mean": pixels.mean(0),
        "deviation": pixels.std(0),
        "deviation, fit_batches": pixels.std(0),
        "scaled deviation": np.ones(3),
    }
    for label, values in expected.items():
        np.testing.assert_allclose(np.array(rows[label].split(), float), values, atol=1e-3)
