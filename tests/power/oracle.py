"""The power transform's formulas in extended precision, written without gpuscale."""

import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.dps = 80


class Column:
    """One column's distinct values, with their shares. Slow: keep the distinct values few."""

    def __init__(self, x, method, offset=0):
        x = np.asarray(x).ravel()
        self.values, self.index, counts = np.unique(x, return_inverse=True, return_counts=True)
        self.shares = [mp.mpf(int(count)) / len(x) for count in counts]
        exact = [mp.mpf(value) for value in self.values.tolist()]
        if method == "box-cox":
            self.logs, self.pivots = [mp.log(v + offset) for v in exact], [0] * len(exact)
        else:
            self.logs = [mp.sign(v) * mp.log1p(abs(v)) for v in exact]
            self.pivots = [2 * (v < 0) for v in exact]

    def _mean(self, terms):
        return mp.fdot(self.shares, terms)

    def _curve(self, lam, raw=False):
        # On one side the "- 1" is a constant, which would only cost digits.
        grow = mp.expm1 if raw or len(set(self.pivots)) > 1 else mp.exp
        rates = [mp.mpf(lam) - pivot for pivot in self.pivots]
        return [grow(r * t) / r if r else t for r, t in zip(rates, self.logs, strict=True)]

    def _moments(self, y):
        mean = self._mean(y)
        return mean, mp.sqrt(self._mean([(v - mean) ** 2 for v in y]))

    def transformed(self, lam, standardize=True):
        y = self._curve(lam, raw=not standardize)
        mean, std = self._moments(y) if standardize else (0, 1)
        return np.array([float((v - mean) / std) for v in y])[self.index]

    def likelihood(self, lam):
        return lam * self._mean(self.logs) - mp.log(self._moments(self._curve(lam))[1])

    def peaks_within(self, lam, tolerance):
        """The likelihood is concave, so it is enough that it rises before and falls after."""
        lam = mp.mpf(lam)
        room = tolerance * max(1, abs(lam))
        return all(
            self.likelihood(lam + side * room) < self.likelihood(lam + side * room * 0.999)
            for side in (-1, 1)
        )
