"""A summary of observed values that ignores their order, names and rounding error."""

from dataclasses import dataclass

import numpy as np

from pymc_bridge.core.density import Array

_FREQUENCIES = np.sqrt([0, 2, 3, 5, 7, 11])


@dataclass(frozen=True)
class Fingerprint:
    """`sketch` holds weighted sums of the sorted values; the first is their plain sum.

    `partial` says that some of the data may sit in a Potential, where we cannot see it.
    """

    names: tuple[str, ...]
    count: int
    lowest: float
    highest: float
    magnitude: float
    sketch: tuple[float, ...]
    precision: float
    partial: bool

    @classmethod
    def of(cls, observations: dict[str, Array], partial: bool) -> "Fingerprint":
        arrays = [array.ravel() for array in observations.values()]
        values = np.sort(np.concatenate([np.empty(0), *arrays]))
        values = values[np.isfinite(values)]
        sketch = [values @ np.cos(rate * np.arange(len(values))) for rate in _FREQUENCIES]
        single = any(array.dtype == np.float32 for array in arrays)
        return cls(
            names=tuple(observations),
            count=len(values),
            lowest=float(values[0]) if len(values) else 0.0,
            highest=float(values[-1]) if len(values) else 0.0,
            magnitude=float(np.abs(values).sum()),
            sketch=tuple(map(float, sketch)),
            precision=1e-7 if single else 1e-13,
            partial=partial,
        )

    def matches(self, other: "Fingerprint") -> bool:
        tolerance = max(self.precision, other.precision) * (self.magnitude + self.count * 1e-3)
        gaps = np.abs(np.subtract(self.sketch, other.sketch))
        return self.count == other.count and bool((gaps <= tolerance).all())

    def __str__(self) -> str:
        if not self.count:
            return "no observed values"
        return (
            f"{self.count:,} values of {', '.join(self.names)} from {self.lowest:.6g} to "
            f"{self.highest:.6g}, mean {self.sketch[0] / self.count:.8g}"
        )
