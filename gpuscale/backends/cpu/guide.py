"""A table that tells a search among each feature's knots where to start.

Buckets are even in the logarithm of the distance from where a feature's knots are densest, which
suits normal and skewed columns and heavy tails alike. The bits of a positive float serve as its
logarithm, since they never fall as it rises. Any buckets give the right answer.
"""

import numpy as np

from gpuscale.backends.cpu.scratch import scratch
from gpuscale.floats import bits_of

BUCKETS = 1 << 14
"""The most buckets for a feature, on average."""
DENSE_KNOTS = 16
"""Over the span of the closest so many knots, buckets are of one width."""


class Guide:
    """For (features, width) knots, each row ascending and ending in one NaN or more."""

    def __init__(self, knots: np.ndarray, index_dtype: np.dtype) -> None:
        features, width = knots.shape
        apart = min(DENSE_KNOTS, max(width // 4, 1))
        spans = np.fmin(knots[:, apart:] - knots[:, :-apart], np.finfo(knots.dtype).max)
        densest = np.arange(features), spans.argmin(axis=1)
        # The padding, and a column that has no knots, must not widen the range.
        filled = np.nan_to_num(np.fmax.accumulate(knots, axis=1), copy=False)
        # A centre of -0.0 leaves both zeros at a distance of +0.0.
        center = -(0 - filled[densest])
        reach = np.minimum(spans[densest], filled[:, -1] - filled[:, 0])
        self.operands = np.array([bits_of(center), bits_of(reach), np.zeros_like(bits_of(reach))])
        """(3, features): the bits of each centre and reach, and the bucket of the centre."""

        self._shift = 0
        ends = self._buckets(filled[:, [0, -1]], self.operands[..., None]).astype(np.float64)
        self._shift = int(np.ptp(ends, axis=1).mean() / BUCKETS).bit_length()
        buckets = self._buckets(filled, self.operands[..., None])
        sizes = buckets[:, -1] - buckets[:, 0] + 1
        self.operands[2] = sizes.cumsum() - sizes - buckets[:, 0]
        buckets = buckets + self.operands[2][:, None]

        self.window = min(int(np.bincount(buckets[knots == knots]).max(initial=0)) + 1, width)
        """How many knots the search must cover."""
        # The buckets after one knot's, up to the next knot's, start at the former.
        before = np.arange(-1, width - 1).clip(0, width - self.window)
        starts = (before + np.arange(features)[:, None] * width).astype(index_dtype)
        self._starts = starts.repeat(np.diff(buckets.ravel(), prepend=-1))

    def starts(self, x: np.ndarray, operands: np.ndarray, out: np.ndarray) -> None:
        """Flat indices into the knots, for x between a feature's first and last, or NaN."""
        self._starts.take(self._buckets(x, operands), mode="clip", out=out)

    def _buckets(self, x: np.ndarray, operands: np.ndarray) -> np.ndarray:
        center, reach, central = operands
        distance = np.subtract(x, center.view(x.dtype), out=scratch("term", x.shape, x.dtype))
        size = np.abs(distance, out=scratch("sum", x.shape, x.dtype))
        size += reach.view(x.dtype)
        steps, sign = bits_of(size), bits_of(distance)
        steps -= reach
        steps >>= self._shift
        sign >>= 8 * x.itemsize - 1
        steps ^= sign  # Counts down from -1 below the centre.
        buckets = scratch("operand 0", x.shape, np.intp)
        return np.add(steps, central, out=buckets)
