"""Keys of every kind, in every container, and what is wrong with some."""

import datetime

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpuscale as gs

pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")
pa = pytest.importorskip("pyarrow")

ORDER = [2, 0, 1, 0, 2, 1]
X = np.array([200.0, 0, 10, 2, 400, 30])
Z = [0, 0, 0, 1, 1, 1]
DAYS = [datetime.date(1969, 1, 2), datetime.date(2020, 1, 1), datetime.date(2021, 5, 5)]
UTC = [datetime.datetime(2020, 1, day, tzinfo=datetime.UTC) for day in (1, 2, 3)]


def rows(values):
    return [values[place] for place in ORDER]


def anywhere(keys):
    series = pd.Series(keys)
    chunked = pa.chunked_array([pa.array(keys[:2]), pa.array(keys[2:])])
    arrow = [pa.array(keys), chunked, chunked.dictionary_encode()]
    categories = [series.astype("category"), pd.Categorical(keys, series.unique())]
    nullable = [series.convert_dtypes(), pd.Series(pd.arrays.ArrowExtensionArray(chunked))]
    return [
        keys,
        np.array(keys),
        series,
        pd.Index(keys),
        pl.Series(keys),
        *arrow,
        *categories,
        *nullable,
    ]


def alike():
    text, days = rows(["", "größe", "z"]), rows(DAYS)
    yield [
        *anywhere(text),
        pl.Series(text, dtype=pl.Categorical),
        pl.Series(text, dtype=pl.Enum(["z", "unused", "größe", ""])),
        pa.array(text, pa.string_view()),
        np.array(text, np.dtypes.StringDType()),
    ]
    small = rows([-100, 3, 100])
    yield anywhere(small) + [np.array(small, dtype) for dtype in ("i1", ">i4", "f4", "f8")]
    yield anywhere(rows([-(2**63), 2**62, 2**62 + 1]))
    huge = rows([1, 2**63, 2**63 + 1])
    yield [huge, np.array(huge, np.uint64), pl.Series(huge, dtype=pl.UInt64)]
    yield [np.array(rows([0.1, 0.2, 7]), dtype) for dtype in ("f4", "f8")]
    yield anywhere(days) + [np.array(days, f"M8[{unit}]") for unit in ("D", "s", "ns")]
    zoned = pd.Series(rows(UTC)).dt.tz_convert("Asia/Tokyo")
    yield [*anywhere(rows(UTC)), zoned, pl.from_pandas(zoned)]


KINDS = ["text", "small", "sparse", "unsigned", "fractions", "dates", "zoned"]


@pytest.mark.parametrize("containers", [*alike()], ids=KINDS)
def test_keys_match_across_containers_and_files(containers, tmp_path):
    for fitted in containers:
        scaler = gs.GroupScaler(gs.MinMaxScaler()).fit(X, groups=fitted)
        scaler.save(tmp_path / "scaler.json")
        loaded = gs.load(tmp_path / "scaler.json")
        assert_array_equal(loaded.groups_, scaler.groups_)
        assert scaler.scaler_for(containers[0][0]).data_min_ == 200
        for given in containers:
            assert_array_equal(scaler.transform(X, given), Z)
            assert_array_equal(loaded.transform(X, given), Z)


def test_an_xarray_coordinate_serves_as_keys():
    data = pytest.importorskip("xarray").DataArray(X, {"shop": ("row", ORDER)}, ["row"])
    assert_array_equal(gs.GroupScaler(gs.MinMaxScaler()).fit_transform(data, groups=data.shop), Z)


def test_many_scattered_integers():
    keys = np.random.default_rng(0).integers(-(2**62), 2**62, 5000).repeat(2)
    scaler = gs.GroupScaler(gs.MinMaxScaler())
    assert_array_equal(scaler.fit_transform(np.arange(10_000), groups=keys), [0, 1] * 5000)
    assert_array_equal(scaler.groups_, np.unique(keys))


def test_several_columns(tmp_path):
    pairs = rows([("a", DAYS[1]), ("a", DAYS[2]), ("b", DAYS[1])])
    frame = pd.DataFrame(pairs, columns=["shop", "day"])
    scaler = gs.GroupScaler(gs.MinMaxScaler()).fit(X, groups=frame)
    assert scaler.groups_.tolist() == sorted(set(pairs))
    assert scaler.scaler_for(("b", DAYS[1])).data_max_ == 400
    scaler.save(tmp_path / "scaler.json")
    others = pd.MultiIndex.from_frame(frame), frame.to_numpy(), frame.to_records(index=False)
    for given in (pairs, pl.from_pandas(frame), *others):
        assert_array_equal(gs.load(tmp_path / "scaler.json").transform(X, given), Z)
    for unseen in [("b", DAYS[2]), ("b", DAYS[0]), ("c", DAYS[2]), ("b", None)]:
        with pytest.raises(ValueError, match=f"did not see the key \\('{unseen[0]}', "):
            scaler.transform([1.0], [unseen])
    with pytest.raises(ValueError, match="1 column.*had 2"):
        scaler.transform([1.0], ["a"])


@pytest.mark.parametrize("key", ["a", 7, DAYS[0]])
def test_null_keys(key):
    scaler = gs.GroupScaler(gs.MinMaxScaler(), unseen="global").fit([0, 4], groups=[key, key])
    nulls = [[key, null] for null in (None, np.nan, pd.NA, pd.NaT)]
    series = [pd.Series([key, None]), pl.Series([key, None]), pa.array([key, None])]
    for keys in [*nulls, *series, pd.Categorical([key, None]), np.ma.array([key] * 2, mask=[0, 1])]:
        with pytest.raises(ValueError, match="row 1 is null"):
            scaler.fit([5, 6], groups=keys)
        assert_array_equal(scaler.set_params(unseen="global").transform([1, 2], keys), [0.25, 0.5])
        with pytest.raises(ValueError, match="null"):
            scaler.set_params(unseen="error").transform([1, 2], keys)
    for keys in ([None], pl.Series([None]), pa.array([None]), pd.Series([None])):
        assert_array_equal(scaler.set_params(unseen="global").transform([1], keys), [0.25])


@pytest.mark.parametrize(
    ("fitted", "given"), [(1, "1"), ("2020-01-01", DAYS[1]), (DAYS[1], UTC[0]), (DAYS[1], 18262)]
)
def test_another_kind_of_key_is_refused_even_where_unseen_keys_are_not(fitted, given):
    scaler = gs.GroupScaler(gs.MinMaxScaler(), unseen="global").fit([1.0], groups=[fitted])
    with pytest.raises(TypeError, match="Convert one to the other"):
        scaler.transform([1.0], [given])


@pytest.mark.parametrize(
    ("fitted", "near"), [(1, 1.5), (True, 2), (DAYS[1], datetime.datetime(2020, 1, 1, 12))]
)
def test_a_key_is_never_rounded_to_another(fitted, near):
    with pytest.raises(ValueError, match="did not see"):
        gs.GroupScaler(gs.MinMaxScaler()).fit([1.0], groups=[fitted]).transform([1.0], [near])


@pytest.mark.parametrize(
    ("keys", "error", "cause"),
    [
        ([1, "1"], TypeError, "one kind"),
        ([DAYS[0], UTC[0]], TypeError, "time zone"),
        ([("a", "b"), "ab"], TypeError, "mix tuples"),
        ([(1, 2), (1,)], ValueError, "different lengths"),
        ([1j, 2j], TypeError, "must have an order"),
        (np.array([2.0**60, 1]), ValueError, "may have merged"),
        ([1, 2, 3], ValueError, "2 rows, but there are 3 keys"),
        ([], ValueError, "2 rows, but there are 0 keys"),
        ("ab", ValueError, "one key for each row"),
        (None, ValueError, "neither"),
    ],
)
def test_bad_keys(keys, error, cause):
    with pytest.raises(error, match=cause):
        gs.GroupScaler(gs.MinMaxScaler()).fit([1.0, 2.0], groups=keys)


def test_keys_and_values_on_either_side(cupy):
    pairs = np.array(rows([(1, 5), (1, 6), (2, 5)]))
    for place in (np.asarray, cupy.asarray):
        scaler = gs.GroupScaler(gs.MinMaxScaler()).fit(place(X), groups=cupy.asarray(pairs))
        assert_allclose(scaler.transform(cupy.asarray(X), pairs).get(), Z)
        assert_allclose(scaler.transform(X, cupy.asarray(pairs)), Z)
        with pytest.raises(ValueError, match=r"key \(2, 6\)"):
            scaler.transform(place(X[:1]), cupy.asarray([[2, 6]]))


@pytest.mark.parametrize("nanoseconds", [0, 1])
@pytest.mark.parametrize("paired", [False, True])
def test_listed_times_with_a_zone_are_keys_again(nanoseconds, paired, tmp_path):
    times = pd.Series([UTC[place] for place in ORDER]).dt.tz_convert("Asia/Tokyo")
    keys = pd.DataFrame({"time": times + pd.Timedelta(nanoseconds)} | ({"k": 1} if paired else {}))
    scaler = gs.GroupScaler(gs.MinMaxScaler()).fit(X, groups=keys)
    assert [scaler.scaler_for(key).data_max_[0] for key in scaler.groups_] == [2, 30, 400]
    assert_allclose(scaler.transform(X, groups=scaler.groups_[ORDER]), Z)
    if nanoseconds:
        with pytest.raises(ValueError, match="both nanoseconds and a time zone"):
            scaler.save(tmp_path / "fit.json")


def test_a_column_of_tuples_is_several_keys(tmp_path):
    frame = pd.DataFrame({"x": X, "key": [("a", place) for place in ORDER]})
    gs.GroupScaler(gs.MinMaxScaler(), by="key").fit(frame).save(tmp_path / "fit.json")
    loaded = gs.load(tmp_path / "fit.json")
    assert_allclose(loaded.transform(frame)["x"], Z)
    assert loaded.scaler_for(("a", 1)).data_max_ == 30
    scaler = gs.GroupScaler(gs.MinMaxScaler(), unseen="global").fit(X, groups=frame["key"])
    assert_allclose(scaler.transform([100, 20], groups=[None, ("a", 1)]), [0.25, 0.5])


def test_a_null_key_in_dask_is_given_no_row_number():
    dd = pytest.importorskip("dask.dataframe")
    frame = dd.from_pandas(pd.DataFrame({"x": X, "key": [1, 2, 1, 2, None, 1]}), npartitions=2)
    with pytest.raises(ValueError, match="key of a row is null"):
        gs.GroupScaler(gs.MinMaxScaler(), by="key").fit(frame)
