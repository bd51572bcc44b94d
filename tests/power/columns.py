"""Columns of the kinds that trouble power transforms, as functions of a generator and a size."""

import numpy as np


def tied(values, size, random):
    """Every value at least once. Few distinct values keep the exact oracle quick."""
    return random.permutation(np.append(values, random.choice(values, size - len(values))))


def _skewed(random, count=24):
    return random.gamma(3, size=count)


def _years(random):
    return 2020 - (4 * _skewed(random)).round()


ORDINARY = {
    "skewed": _skewed,
    "left-skewed": lambda random: 100 * random.beta(5, 1, 24),
    "counts": lambda random: (2 * _skewed(random)).round(),
    "negative": lambda random: -_skewed(random),
    "mixed signs": lambda random: _skewed(random) - 2,
    "mixed millions": lambda random: 1e6 * (_skewed(random) - 1.5),
    "new years": _years,
    "old years": lambda random: 4000 - _years(random),
    "body temperatures": lambda random: 36 + (0.3 * _skewed(random)).round(1),
    "latitudes": lambda random: 52.37 + 1e-4 * _skewed(random),
    "tiny": lambda random: 1e-20 * _skewed(random),
    "tiny mixed": lambda random: 1e-30 * (_skewed(random) - 2),
    "huge": lambda random: 1e30 * _skewed(random),
    "huge mixed": lambda random: 1e25 * (_skewed(random) - 2),
}

FLOAT64_ONLY = {
    "timestamps": lambda random: 1.7e15 + (300 * _skewed(random)).round(),
    "1e300": lambda random: 1e300 * _skewed(random),
    "1e300 mixed": lambda random: 1e300 * (_skewed(random) - 2),
    "all of float64": lambda random: np.exp(random.uniform(-700, 700, 24)),
}


def _mostly(common, rare):
    return lambda random: np.append(np.resize(common(random), 3000), rare)


FLATTENING = {
    "rare flag": _mostly(lambda _: 0, [1] * 5),
    "rare zero": _mostly(lambda _: 1, [0] * 5),
    "rare large flag": _mostly(lambda _: 0, [1000] * 5),
    "mostly-zero amounts": _mostly(lambda _: 0, 3 * 1.2 ** np.arange(40)),
    "mostly-zero refunds": _mostly(lambda _: 0, -3 * 1.2 ** np.arange(40)),
    "years with a sentinel": _mostly(_years, [-1] * 20),
    "years with zeros": _mostly(_years, [0] * 20),
    "far outliers, 1 in 1000": lambda random: np.append(
        np.resize(10 + _skewed(random), 2997), [1e30] * 3
    ),
    "a far outlier among mostly zeros": _mostly(
        lambda random: np.append([0] * 36, _skewed(random) / 60), [9999]
    ),
    "a flag among residue": _mostly(lambda random: 1e-16 * _skewed(random), [1]),
}

OUTLIERS = {
    "above shares": _mostly(lambda random: _skewed(random) / 60, [9999]),
    "far above": _mostly(lambda random: 10 + _skewed(random), [1e20, 1e30]),
    "below debts": _mostly(lambda random: -_skewed(random) / 60, [-9999] * 3),
    "below years": _mostly(_years, [1, 99]),
    "below years, with a sign": _mostly(_years, [-1]),
    "above negative years": _mostly(lambda random: -_years(random), [5]),
    "below timestamps": _mostly(lambda random: 1.7e9 + 1e5 * _skewed(random), [-1]),
}
"""Under 0.1% of the rows, at the end that the likelihood's maximum flattens."""
