import re
import runpy

import pytest

from tests.scripts import ROOT


def test_the_window_scaler_helps_on_a_season_that_training_lacked(capsys):
    pytest.importorskip("vega_datasets")
    runpy.run_path(str(ROOT / "examples/forecast.py"), run_name="__main__")
    errors = dict(re.findall(r"^(\w+) .* error (\S+) F$", capsys.readouterr().out, re.MULTILINE))
    assert float(errors["with"]) < float(errors["without"])
