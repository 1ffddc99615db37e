"""A log density over flat unconstrained vectors, evaluated in batches and counted."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pymc_bridge.errors import FitError

Array = NDArray[Any]
PointFunction = Callable[[Array], Sequence[Any]]
BatchFunction = Callable[[Array, bool], tuple[Array, Array]]
Region = Callable[[Array], Array]

LOG_2PI = float(np.log(2 * np.pi))


def evaluate_rows(function: PointFunction, points: Array, gradient: bool) -> tuple[Array, Array]:
    """Call `function`, which returns (value, gradient) or (value,), on each row."""
    values = np.full(len(points), np.nan)
    gradients = np.full((len(points), points.shape[1] if gradient else 0), np.nan)
    with np.errstate(all="ignore"):
        for row in np.flatnonzero(np.isfinite(points).all(axis=1)).tolist():
            try:
                result = function(points[row])
            except (ArithmeticError, ValueError):
                continue  # Solvers fail in the far tails. The NaN is counted and reported.
            values[row] = result[0]
            if gradient:
                gradients[row] = result[1]
    values[values == np.inf] = np.nan
    return values, gradients


@dataclass
class LogDensity:
    """An unnormalised log density. `epsilon` is the precision of its arithmetic.

    `clock` tells the seconds as if one process did all the evaluations, so that decisions on effort
    do not depend on how many workers share them.
    """

    batch: BatchFunction
    size: int
    has_gradient: bool = True
    epsilon: float = float(np.finfo(float).eps)
    clock: Callable[[], float] = time.perf_counter
    calls: int = 0
    _limit: float = np.inf

    def values(self, points: Array) -> Array:
        return self._evaluate(points, False)[0]

    def values_and_gradients(self, points: Array) -> tuple[Array, Array]:
        """For a density with no gradient, the gradients have no columns."""
        return self._evaluate(points, self.has_gradient)

    def usable(self, points: Array) -> Array:
        """Tell, for each point, whether the density and its gradient are both finite."""
        values, gradients = self.values_and_gradients(points)
        return np.isfinite(values) & np.isfinite(gradients).all(axis=1)

    def within(self, region: Region) -> "LogDensity":
        """Return this density, set to zero outside `region`."""

        def batch(points: Array, gradient: bool) -> tuple[Array, Array]:
            values, gradients = self._evaluate(points, gradient)
            return np.where(region(points), values, -np.inf), gradients

        return LogDensity(batch, self.size, self.has_gradient, self.epsilon, self.clock)

    @contextmanager
    def limited(self, calls: float) -> Iterator[None]:
        """Fail a fit that asks for more than this many further evaluations."""
        outer, self._limit = self._limit, min(self._limit, self.calls + calls)
        try:
            yield
        finally:
            self._limit = outer

    def require(self, calls: float) -> None:
        """Fail now if work of this size is bound to pass the limit."""
        if self.calls + calls > self._limit:
            raise FitError("the optimiser needs more density evaluations than it is worth")

    def _evaluate(self, points: Array, gradient: bool) -> tuple[Array, Array]:
        self.require(len(points))
        self.calls += len(points)
        return self.batch(np.ascontiguousarray(points), gradient)


def chunks(count: int, width: int, elements: int = 1_000_000) -> list[slice]:
    """Cut `count` rows of this width into pieces small enough to hold many copies of."""
    rows = max(1, elements // max(1, width))
    return [slice(start, start + rows) for start in range(0, count, rows)]


def evenly(total: int, wanted: int) -> Array:
    """Return at most `wanted` evenly spaced indices below `total`."""
    wanted = min(total, wanted)
    return np.arange(wanted) * total // wanted
