"""Log and asinh in skl2onnx, though scikit-learn has no such class."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpuscale as gs

skl2onnx = pytest.importorskip("skl2onnx")
onnxruntime = pytest.importorskip("onnxruntime")


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    "scaler", [gs.AsinhTransformer([5, 1e-3]), gs.LogTransformer(offset="auto", base=2)], ids=repr
)
def test_the_graph_gives_the_transform(scaler, dtype):
    X = np.array([[0, 1e-9], [-700, 3], [np.nan, 0], [2, np.finfo(dtype).max]], dtype)
    session = onnxruntime.InferenceSession(skl2onnx.to_onnx(scaler.fit(X), X).SerializeToString())
    (got,), tolerance = session.run(None, {"X": X}), 2e-6 if dtype == "f4" else 1e-12
    assert got.dtype == dtype
    assert_allclose(got, scaler.transform(X), tolerance, tolerance)
