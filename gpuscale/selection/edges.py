"""Where to lay the edges of a pass. Any edges give the right answer; good ones save passes.

A sample is (features, rows), sorted along its rows with NaN last. Levels are shares of 1 here.
"""

import numpy as np

from gpuscale.floats import bits_of
from gpuscale.selection.ordering import ordinal
from gpuscale.summaries import interpolate
from gpuscale.typing import Counts, Floats

TIED_RUN = 4
"""A value that repeats this far along the sample is taken to be tied in many rows."""


def just_below(values: np.ndarray) -> np.ndarray:
    return np.nextafter(values, -np.inf)


def bracket_reach(levels: Floats, sampled: Counts | int, margin: float) -> Floats:
    """How many sampled values lie between a level and either end of its bracket.

    That is `margin` standard errors of the level's rank in the sample.
    """
    return margin * np.sqrt(sampled * levels * (1 - levels)) + 2


def brackets(sample: np.ndarray, levels: Floats, margin: float) -> np.ndarray:
    """(features, levels, 2 or 4) edges, the middle two of which should enclose the level.

    With four, each end of the bracket has a cell to itself, where ties are counted uncollected.
    """
    sampled = np.count_nonzero(sample == sample, axis=1)[:, None, None]
    outwards, levels = np.array([-1, 1]), levels[:, None]
    place = (levels * sampled + outwards * bracket_reach(levels, sampled, margin)).astype(np.int64)
    each = np.arange(len(sample))[:, None, None]
    end, further_in = (
        sample[each, k.clip(0, sample.shape[1] - 1)] for k in (place, place - TIED_RUN * outwards)
    )
    within = (place > 0) & (place < sampled)
    low, high = np.where(within, end, outwards * np.inf).astype(sample.dtype).transpose(2, 0, 1)
    if (within & (end == further_in)).any():
        return np.dstack([just_below(low), low, just_below(high), high])
    return np.dstack([low, just_below(high)])


def grid_width(levels: Floats, sampled: Counts | int) -> Floats:
    """The share of the rows under a level's grid: six standard errors, or up to the next grid."""
    return np.minimum(6 / np.sqrt(sampled), 1 / max(len(levels) - 1, 1))


def grid(sample: np.ndarray, levels: Floats, cuts: int) -> np.ndarray:
    """(features, edges): `cuts` edges about each level, at even steps through the sample."""
    last = np.maximum(np.count_nonzero(sample == sample, axis=1) - 1, 0)[:, None]
    steps = np.tile(np.linspace(-0.5, 0.5, cuts), len(levels))
    place = (levels.repeat(cuts) + grid_width(levels, last + 1) * steps).clip(0, 1) * last
    rank = place.astype(np.int64)
    lower, upper = (np.take_along_axis(sample, k, 1) for k in (rank, np.minimum(rank + 1, last)))
    edges = np.sort(interpolate(lower, upper, place - rank).astype(sample.dtype))
    # A repeated edge is a tied value: an edge just below gives it a cell to itself.
    repeated = edges[:, :-1] == edges[:, 1:]
    edges[:, :-1][repeated] = just_below(edges[:, :-1][repeated])
    return np.sort(edges)


def subdivision(low: np.ndarray, high: np.ndarray, cuts: int) -> np.ndarray:
    """(features, edges): `cuts` edges at even steps from each low to its high, and a few more."""
    even = interpolate(low[..., None], high[..., None], np.linspace(0, 1, cuts)).astype(low.dtype)
    # Halving the number of floats in between ends the search however many magnitudes they span.
    halves = [ordinal(bits_of(end)) >> 1 for end in (low, high)]
    halfway = ordinal(halves[0] + halves[1]).view(low.dtype)
    edges = np.dstack([just_below(low), even, halfway, just_below(high)])
    return np.sort(edges.reshape(len(low), -1))
