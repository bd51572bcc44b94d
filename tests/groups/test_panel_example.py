import re
import runpy

import pytest

from tests.scripts import ROOT

EXAMPLE = ROOT / "examples/panel_forecast.py"


def test_the_page_shows_the_example_and_its_output(capsys):
    pytest.importorskip("vega_datasets")
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    output, page = capsys.readouterr().out, (ROOT / "docs/groups.md").read_text(encoding="utf-8")
    naive, forecast = map(float, re.findall(r"off by (.+)%", output))
    assert forecast < naive
    assert output in page
    assert EXAMPLE.read_text(encoding="utf-8").split('"""\n\n', 1)[1] in page
