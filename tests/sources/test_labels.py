"""Of a tuple or list, the first item is used only where it is plainly the features."""

from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import gpuscale as gs

X = np.random.default_rng(0).normal([6, 3, 40], 1, (24, 3))
FRAME = pd.DataFrame(X, columns=list("abc"))
Y = np.arange(24)

LABELLED = {
    "alone": [X],
    "classes": (X, Y),
    "in a list": [X, Y[:, None]],
    "weights too": (X, Y, Y / 2),
    "two targets": [X, X[:, :2]],
    "a mask": (X, X > 5, Y),
    "file names": (X, tuple(map(str, Y))),
    "a record of targets": (X, {"boxes": X}),
    "one label": (X, 7),
    "named": namedtuple("Batch", "x y")(X, X + 1),
    "frame and series": (FRAME, FRAME.a),
    "frame and array": (FRAME, X + 1),
    "two frames": (FRAME, FRAME.add_prefix("next_")),
}


@pytest.mark.parametrize("batch", LABELLED.values(), ids=LABELLED)
def test_features_with_labels(batch):
    scaler = gs.StandardScaler().fit_batches([batch, batch])
    assert scaler.n_samples_seen_ == 48
    assert_allclose(scaler.mean_, X.mean(axis=0))


AMBIGUOUS = {
    "ragged sequences": np.split(X, [5, 11]),
    "two ragged sequences": tuple(np.split(X, [5])),
    "even sequences": np.split(X, 4),
    "two even sequences": np.split(X, 2),
    "two even sequences in a tuple": tuple(np.split(X, 2)),
    "two sequences and labels": (X, X + 1, Y),
    "sequences of two dtypes": [X[:5], X[5:].astype(int)],
    "rows": list(X),
    "features": tuple(X.T),
    "features as columns": np.split(X, 3, axis=1),
    "series": [FRAME.a, FRAME.b],
    "frames": [FRAME[:12], FRAME[12:][list("cba")]],
    "records": [{"a": 1.0, "b": 2.0}, {"a": 3.0}],
    "sparse matrices": [scipy.sparse.csr_array(X)] * 2,
    "sequences with labels": (np.split(X, 2), Y[:2]),
}


@pytest.mark.parametrize("batch", AMBIGUOUS.values(), ids=AMBIGUOUS)
def test_the_ambiguous_is_refused(batch):
    with pytest.raises(TypeError, match="look alike|list of arrays"):
        gs.MaxAbsScaler().fit_batches([batch])


def test_frames_that_all_have_the_chosen_columns_are_ambiguous():
    with pytest.raises(TypeError, match="look alike"):
        gs.StandardScaler(columns=["a"]).fit_batches([(FRAME, FRAME[["a", "b"]])])


def test_windows_with_their_future_but_not_a_list_of_images():
    past, future = X.reshape(2, 12, 3), np.zeros((2, 4, 3))
    scaler = gs.StandardScaler(channel_axis=-1)
    assert_allclose(scaler.fit_batches([(past, future)]).mean_, X.mean(axis=0))
    with pytest.raises(TypeError, match="look alike"):
        scaler.fit_batches([[past, future, future]])


def loader(samples, **options):
    return pytest.importorskip("torch").utils.data.DataLoader(samples, batch_size=5, **options)


@pytest.mark.parametrize(
    "sample",
    [lambda x: x, lambda x: (x,), lambda x: (x, 1), lambda x: [x, "cat", 0.5], lambda x: (x, -x)],
    ids=["bare", "alone", "class", "list", "target of the same shape"],
)
def test_what_torch_collates(sample):
    scaler = gs.StandardScaler().fit_batches(loader(list(map(sample, X))))
    assert_allclose(scaler.mean_, X.mean(axis=0))


@pytest.mark.parametrize(
    ("samples", "options"),
    [
        (X.tolist(), {}),
        (X[:, :2].tolist(), {}),
        (X[:, :1].tolist(), {}),
        ([(row, 1) for row in X.tolist()], {}),
        ([list(steps) for steps in X.reshape(-1, 4, 3)], {}),
        (np.split(X, 6), {"collate_fn": list}),
        (np.split(X, 2), {"collate_fn": tuple}),
    ],
    ids=["lists", "pairs", "singles", "labelled lists", "steps", "sequences", "two sequences"],
)
def test_what_torch_takes_apart_is_refused(samples, options):
    with pytest.raises((TypeError, ValueError), match="A batch"):
        gs.StandardScaler().fit_batches(loader(samples, **options))


def test_collated_dictionaries_are_frames_if_they_hold_columns():
    records = FRAME.assign(name="cat").to_dict("records")
    scaler = gs.StandardScaler(columns=["c", "a"]).fit_batches(loader(records))
    assert_allclose(scaler.mean_, X.mean(axis=0)[[2, 0]])
    for rows in X, X.tolist(), np.tile(X, 2)[:20, :5].tolist():
        with pytest.raises((TypeError, ValueError), match="'x'"):
            gs.StandardScaler().fit_batches(loader([{"x": row, "y": 1} for row in rows]))


def test_samples_that_each_have_their_own_size_are_not_labels():
    images = [np.ones((3, height, 5)) for height in (4, 6, 7)]
    for batches in [images], loader(images[:2], collate_fn=list):
        with pytest.raises(TypeError, match="look alike"):
            gs.StandardScaler(channel_axis=1).fit_batches(batches)
    with pytest.raises(TypeError, match="look alike"):
        gs.StandardScaler().fit_batches([[FRAME, FRAME.assign(new=1)]])
    weighted = loader([(x, x[:1], x[1:2]) for x in X])
    assert_allclose(gs.StandardScaler().fit_batches(weighted).mean_, X.mean(axis=0))


def test_keys_before_the_data_are_named():
    for batches in FRAME.groupby(Y.astype(str)), enumerate([X]):
        with pytest.raises(TypeError, match="key before its data"):
            gs.StandardScaler().fit_batches(batches)


def test_a_list_of_objects_that_make_their_values_is_checked():
    rng = np.random.default_rng(0)

    class Augmented:
        shape = X.shape

        def __array__(self, dtype=None, copy=None):
            return X + rng.normal(size=X.shape)

    with pytest.raises(ValueError, match="changed between the passes"):
        gs.RobustScaler().fit_batches([X, (Augmented(), Y)])
