import re

import pytest

from tests import scripts

DEMO = "import runpy; runpy.run_path('examples/demo.py', run_name='__main__')"


@pytest.mark.parametrize(
    ("backend", "setup"),
    [
        ("cpu", "import sys; sys.modules['cupy'] = None"),
        pytest.param("cuda", "import tests.gpu", marks=pytest.mark.cuda),
    ],
    ids=["without CuPy", "with a GPU"],
)
def test_demo_runs_every_scaler_and_shows_why_scaling_matters(backend, setup):
    wine, cancer = scripts.output_of("-c", f"{setup}; {DEMO}").split("Wine")[1].split("Breast")
    assert re.search(r"^unscaled .* 0\.6633$", wine, re.MULTILINE)
    assert re.search(rf"^standard +{backend} .* 0\.9608$", wine, re.MULTILINE)
    assert wine.count(backend) == cancer.count(backend) == 10
