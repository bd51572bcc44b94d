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
from gpuscale.stats.power.outliers import bulk_extrema
from gpuscale.stats.power.sides import SIGNS, Sides, rates
from gpuscale.summaries import Extrema, PowerProbe, PowerSums
from gpuscale.typing import Floats

SAMPLE_ROWS = 1 << 16
FEW_VALUES = 1 << 17
"""Up to here float32 arithmetic would save nothing."""

_SAMPLE_PASSES = 12
_MOST_PASSES = 60
_SAMPLING_ERRORS = 4.0
"""A step on the sample is good enough when its error is surely within so many standard errors."""
_SMALL_CORRECTION = 0.3
"""Or when its last order changed it by this little: one pass over all rows then usually does."""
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
    count: Floats
    positions: Floats
    likelihood: Likelihood
    step: Floats
    error: Floats
    """The last pass's counts, anchors and series; the step from it to `lambdas`, and its error."""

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
        self.merging_end = np.zeros(len(constant))  # 1 or -1 where top or bottom outliers merge.
        # The logarithm is the best-conditioned start; a column of both signs has no such lambda.
        logarithm = np.where(sides.straddles, 1.0, np.where(sides.present[0], 0.0, 2.0))
        self.lambdas = np.where(self.free, logarithm, 1.0 if given is None else given)
        self.middle = sides.reach / 2
        self.floor, self.ceiling = self._unbounded()

    def run(self, source: Source, sample: Source) -> Floats:
        """The lambdas."""
        guide = None
        self.sample_error = _SAMPLING_ERRORS / np.sqrt(sample.rows())
        if sample.rows() < self.extrema.rows:
            self._solve_roughly(partial(_pass_over, sample), self.free)
            guide = partial(_pass_with_extremes, sample, self.extrema)
        else:
            source = sample
        every_row = partial(_pass_over, source)
        self._solve(every_row, guide)
        if self.pinned.any():
            pinned, limits, at_limit = self.pinned, self.limits, self.lambdas
            flat_end = pinned * np.sign(1 - at_limit)
            bulk = bulk_extrema(source, sample, self.extrema, self.sides, self.count, flat_end)
            self.merging_end = flat_end * self._solve_for_bulk(bulk, every_row, guide)
            protected, found = pinned & (self.merging_end == 0), self.lambdas
            self.lambdas = np.where(protected, limits.pull(at_limit, RECOVERED, protected), found)
            self.free = np.zeros_like(self.free)
            if self.standardize and (self.lambdas != found).any():
                self.floor, self.ceiling = self._unbounded()
                self._solve(every_row, None)
        return self.lambdas

    def merged_extremes(self) -> Floats:
        """(2, features): the lowest and highest value where outliers merge with it, else NaN."""
        ends = [self.extrema.minimum, self.extrema.maximum]
        return np.where(self.merging_end == -SIGNS, ends, np.nan)

    def curve(self, count: int) -> Power:
        """The standardised curve of `count` sides. A constant column gets a scale of 1."""
        sides, rate = self.sides, rates(self.lambdas, len(self.sides))
        mean, std = self.likelihood.moments(self.step) * sides.width
        flat = np.exp(-(rate * sides.nearest_log).sum(axis=0)).clip(1e-300, 1e300)
        std = np.where(self.varied, std, flat)
        log_unit = self.likelihood.log_unit + self.likelihood.unit_slope * self.step
        exponent = rate * self.positions * sides.straddles - log_unit
        gain = sides.signs * np.exp(exponent) / std
        return standardized(sides, count, self.lambdas, self.positions, gain, -mean / std)

    def _solve_for_bulk(self, bulk: Extrema, take_pass: Pass, guide: Pass | None) -> np.ndarray:
        """Search on, within the limits of the bulk alone. Returns where the maximum is inside."""
        trimmed = (bulk.minimum > self.extrema.minimum) | (bulk.maximum < self.extrema.maximum)
        if trimmed.any():
            sides = Sides.of(bulk, len(self.sides), self.sides.offset, self.sides.offset_low)
            self.limits, self.free = Limits.of(sides, self.limits.raw_dtype), trimmed
            self.floor, self.ceiling = self._unbounded()
            if guide:
                self._solve_roughly(guide, trimmed)
            self._solve(take_pass, None)
        return np.asarray(trimmed & ~self.pinned)

    def _solve_roughly(self, take_pass: Pass, chosen: np.ndarray) -> None:
        self.below, self.above = self._unbounded()
        for passes in range(1, _SAMPLE_PASSES + 1):
            trusted = self._advance(take_pass, chosen)
            there = self._roughly_there() | (self.likelihood.step_correction() <= _SMALL_CORRECTION)
            # What a second try does not mend, the sample lacks: a rare value or sign.
            if np.where(trusted, there, ~self.varied | (passes > 1)).all():
                break
        # The first pass is anchored blindly, so its sums cancel more than later ones will.
        reanchored = (passes == 1) & ~self.sides.straddles
        cancellation = np.where(reanchored, 1.0, self.likelihood.cancellation)
        self.precise |= bool((trusted & ~self._suits_float32(cancellation)).any())
        self.below, self.above = self._unbounded()

    def _solve(self, take_pass: Pass, guide: Pass | None) -> None:
        self.below, self.above = self._unbounded()
        for _ in range(_MOST_PASSES):
            was_precise = self.precise
            trusted = self._advance(take_pass, self.free)
            near = self.error <= self._lambda_room()
            near &= self.likelihood.moments_error(self.step) <= self.moments_tolerance
            enough = was_precise or trusted & self._suits_float32(self.likelihood.cancellation)
            if (self.varied & np.logical_not(enough)).any():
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
        self.count = sums.count.sum(axis=0)
        # The geometric mean anchors the next pass.
        middle = self.positions + sums.logs / sums.count * sides.width
        self.middle = np.where(np.isfinite(middle), middle, self.middle)

        trusted = self.varied & (found.cancellation <= (1e12 if self.precise else 1e4))
        trusted &= np.isfinite(found.cumulants[3]) & ((found.cumulants[1] > 0) | ~self.free)
        self.precise |= not np.isfinite(sums.squares).all()
        moving = trusted & chosen
        self.below = np.where(moving & (found.excess < 0), start, self.below)
        self.above = np.where(moving & (found.excess > 0), start, self.above)
        target = start + found.step / sides.width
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

    def _suits_float32(self, cancellation: Floats) -> np.ndarray:
        rounding = _FLOAT32_ROUNDING * cancellation
        searching = self.free & ~self.pinned
        sharp = self.likelihood.rounding_error(rounding) <= self._lambda_room() / 2
        steady = rounding / 2 <= self.moments_tolerance
        return np.asarray(steady & (sharp | ~searching))
