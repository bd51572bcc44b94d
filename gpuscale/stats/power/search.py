"""The maximum-likelihood lambda of every column, and the standardised curve at it.

The search converges on a sample, then takes the same steps on all rows. A pass gives Taylor
series, so the last step needs no pass of its own, and ordinary data takes one or two.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from gpuscale.backends.cpu.power_sums import power_sums
from gpuscale.errors import BadColumnError
from gpuscale.maps import Power
from gpuscale.sources.base import Source, power_sums_of
from gpuscale.stats.power.curves import standardized
from gpuscale.stats.power.likelihood import Likelihood
from gpuscale.stats.power.limits import RECOVERED, WELL_SEPARATED, Limits
from gpuscale.stats.power.sides import Sides, rates
from gpuscale.summaries import Extrema, PowerProbe, PowerSums
from gpuscale.typing import Floats

SAMPLE_ROWS = 1 << 16
FEW_VALUES = 1 << 17
"""Up to here float32 arithmetic would save nothing."""

_SAMPLE_PASSES = 12
_MOST_PASSES = 60
_SAMPLING_ERRORS = 4.0
"""A step on the sample is good enough when its error is surely within so many standard errors."""
_FLOAT32_ROUNDING = 2e-7
"""Of a float32 sum over tied values, whose roundings do not average out."""
_FLOAT32_TINY = 1e-25
"""A GPU flushes float32 differences well below this to zero."""

Pass = Callable[[PowerProbe], PowerSums]


def _pass_over(source: Source, probe: PowerProbe) -> PowerSums:
    return source.reduce(partial(power_sums_of, probe))


def _pass_with_extremes(sample: Source, extrema: Extrema, probe: PowerProbe) -> PowerSums:
    """The sample's sums, and the columns' extremes with the weight of one row among all."""
    ends = power_sums(np.array([extrema.minimum, extrema.maximum])[..., None], probe)
    weight = sample.rows() / extrema.rows
    weighted = replace(ends, **{name: weight * sums for name, sums in vars(ends).items()})
    return _pass_over(sample, probe).merge(weighted)


class Search:
    """Arithmetic here may overflow or meet NaN by design: run it with NumPy's warnings off.

    Columns that are constant, or whose lambdas are `given`, keep the lambda they start with.
    """

    below: Floats
    above: Floats
    """The maximum lies between these, by the passes over the same rows so far."""
    positions: Floats
    likelihood: Likelihood
    step: Floats
    error: Floats
    """The last pass's anchors, what it found, the step from it to `lambdas`, and its error."""

    def __init__(
        self,
        sides: Sides,
        extrema: Extrema,
        constant: np.ndarray,
        given: Floats | None,
        standardize: bool,
    ) -> None:
        self.sides, self.extrema, self.standardize = sides, extrema, standardize
        self.limits = Limits.of(sides, None if standardize else extrema.dtype)
        # The moments get only part of the output's tolerance.
        wide = extrema.dtype == np.float64
        self.lambda_tolerance, self.moments_tolerance = (1e-7, 1e-9) if wide else (1e-5, 2e-6)
        self.precise = bool(
            wide
            or extrema.rows * len(constant) <= FEW_VALUES
            or min(sides.width.min(), sides.nearest_base.min()) < _FLOAT32_TINY
        )
        self.varied = ~constant & (sides.reach.sum(axis=0) > 0)
        self.free = self.varied & (given is None)
        self.pinned = np.zeros_like(self.free)  # Held at a limit, short of the maximum.
        # The logarithm is the best-conditioned start; a column of both signs has no such lambda.
        logarithm = np.where(sides.straddles, 1.0, np.where(sides.present[0], 0.0, 2.0))
        self.lambdas = np.where(self.free, logarithm, 1.0 if given is None else given)
        self.middle = sides.reach / 2
        self.floor, self.ceiling = self._unbounded()

    def run(self, source: Source, sample: Source) -> Floats:
        """The lambdas."""
        every_row, guide = partial(_pass_over, source), None
        self.sample_error = _SAMPLING_ERRORS / np.sqrt(sample.rows())
        if sample.rows() < self.extrema.rows:
            self._solve_roughly(partial(_pass_over, sample), self.free)
            guide = partial(_pass_with_extremes, sample, self.extrema)
        else:
            every_row = partial(_pass_over, sample)
        self._solve(every_row, guide)
        if self.pinned.any():
            merging, self.free = self.lambdas, np.zeros_like(self.free)
            self.lambdas = self.limits.pull(merging, RECOVERED, self.pinned)
            if self.standardize and (self.lambdas != merging).any():
                self._solve(every_row, None)
        return self.lambdas

    def curve(self, count: int) -> Power:
        """The standardised curve of `count` sides. A constant column gets a scale of 1."""
        sides, rate = self.sides, rates(self.lambdas, len(self.sides))
        mean, std = self.likelihood.moments(self.step) * sides.width
        flat = np.exp(-(rate * sides.nearest_log).sum(axis=0)).clip(1e-300, 1e300)
        std = np.where(self.varied, std, flat)
        exponent = rate * self.positions * sides.straddles - self.likelihood.log_unit
        gain = sides.signs * np.exp(exponent) / std
        return standardized(sides, count, self.lambdas, self.positions, gain, -mean / std)

    def _solve_roughly(self, take_pass: Pass, chosen: np.ndarray) -> None:
        self.below, self.above = self._unbounded()
        for passes in range(1, _SAMPLE_PASSES + 1):
            trusted = self._advance(take_pass, chosen)
            # What a second try does not mend, the sample lacks: a rare value or sign.
            if np.where(trusted, self._roughly_there(), ~self.varied | (passes > 1)).all():
                break
        self.precise |= bool((trusted & ~self._suits_float32()).any())
        self.below, self.above = self._unbounded()

    def _solve(self, take_pass: Pass, guide: Pass | None) -> None:
        self.below, self.above = self._unbounded()
        for _ in range(_MOST_PASSES):
            was_precise = self.precise
            trusted = self._advance(take_pass, self.free)
            near = self.error <= self._lambda_room()
            near &= self.likelihood.moments_error(self.step) <= self.moments_tolerance
            if not was_precise and (self.varied & ~(trusted & self._suits_float32())).any():
                self.precise = True
                self.below, self.above = self._unbounded()
            elif ((trusted & near) | ~self.varied).all():
                return
            if guide and (misled := self.free & ~(trusted & self._roughly_there())).any():
                # Most likely by an outlier or a rare sign that the sample missed.
                self._solve_roughly(guide, misled)
            guide = None
        raise BadColumnError(
            int((self.varied & ~(trusted & near)).argmax()),
            "values whose power transform float64 cannot standardise",
            "Give a lambda nearer to 1 in `lambdas`.",
        )

    def _unbounded(self) -> Floats:
        return np.full((2, len(self.free)), [[-np.inf], [np.inf]])

    def _advance(self, take_pass: Pass, chosen: np.ndarray) -> np.ndarray:
        """One pass, and a step for the chosen columns. Returns those whose sums made sense."""
        sides, start = self.sides, self.lambdas
        self.positions = sides.anchor_positions(start, self.middle)
        sums = take_pass(sides.probe(start, self.positions, self.precise))
        found = self.likelihood = Likelihood.of(sums, sides, start, self.positions)
        # The geometric mean anchors the next pass.
        middle = self.positions + sums.logs / sums.count * sides.width
        self.middle = np.where(np.isfinite(middle), middle, self.middle)

        trusted = self.varied & (found.cancellation <= (1e12 if self.precise else 1e4))
        trusted &= np.isfinite(found.cumulants[3]) & ((found.cumulants[1] > 0) | ~self.free)
        self.precise |= not np.isfinite(sums.squares).all()
        moving = trusted & chosen
        self.below = np.where(moving & (found.excess < 0), start, self.below)
        self.above = np.where(moving & (found.excess > 0), start, self.above)
        target = start + found.step() / sides.width
        inside = (self.below <= target) & (target <= self.above)
        target = np.where(moving, np.where(inside, target, (self.below + self.above) / 2), start)
        self.lambdas = self._within_limits(target, moving)
        self.pinned = np.where(moving, self.lambdas != target, self.pinned)
        self.step = (self.lambdas - start) * sides.width
        self.error = found.step_error(self.step)
        return np.asarray(trusted)

    def _within_limits(self, target: Floats, moving: np.ndarray) -> Floats:
        """A limit takes a search of its own, so one that has been met is remembered."""
        clipped = np.minimum(np.maximum(target, self.floor), self.ceiling)
        pulled = self.limits.pull(clipped, WELL_SEPARATED, moving)
        self.floor = np.where(pulled > clipped, pulled, self.floor)
        self.ceiling = np.where(pulled < clipped, pulled, self.ceiling)
        return pulled

    def _roughly_there(self) -> np.ndarray:
        error = self.error * np.sqrt(abs(self.likelihood.cumulants[1]))
        return np.asarray(error <= self.sample_error)

    def _lambda_room(self) -> Floats:
        return self.lambda_tolerance * np.maximum(1, abs(self.lambdas)) * self.sides.width

    def _suits_float32(self) -> np.ndarray:
        searching = self.free & ~self.pinned
        sharp = self.likelihood.rounding_error(_FLOAT32_ROUNDING) <= self._lambda_room() / 2
        steady = _FLOAT32_ROUNDING * self.likelihood.cancellation / 2 <= self.moments_tolerance
        return np.asarray(steady & (sharp | ~searching))
