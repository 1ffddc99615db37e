"""Square roots R of a covariance, for one vector at a time: what a sampler needs of a metric."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from pymc_bridge.core.approximation import Gaussian
from pymc_bridge.core.density import Array
from pymc_bridge.core.factor import symmetric_lu


class Root(Protocol):
    def apply(self, white: Array, /) -> Array:
        """Return R y."""

    def pull(self, gradient: Array, /) -> Array:
        """Return R' g."""

    def whiten(self, offset: Array, /) -> Array:
        """Return the y that solves R y = x."""

    def push(self, white: Array, /) -> Array:
        """Return the g that solves R' g = y."""


@dataclass(frozen=True)
class DiagonalRoot:
    scales: Array

    def apply(self, vector: Array) -> Array:
        return self.scales * vector

    def whiten(self, vector: Array) -> Array:
        return vector / self.scales

    pull, push = apply, whiten


@dataclass(frozen=True)
class DenseRoot:
    matrix: Array
    inverse: Array

    @classmethod
    def of(cls, gaussian: Gaussian) -> "DenseRoot":
        identity = np.eye(len(gaussian.mode))
        return cls(gaussian.offsets(identity).T.copy(), gaussian.whiten(identity).T.copy())

    def apply(self, white: Array) -> Array:
        return self.matrix.dot(white)

    def pull(self, gradient: Array) -> Array:
        return gradient.dot(self.matrix)

    def whiten(self, offset: Array) -> Array:
        return self.inverse.dot(offset)

    def push(self, white: Array) -> Array:
        return white.dot(self.inverse)


class SparseRoot:
    """The nested Gaussian's own root, whose cost is linear in the size of its sparse factor."""

    def __init__(self, gaussian: Gaussian) -> None:
        self._gaussian, nested = gaussian, gaussian.nested
        self._hyper, self._latent, self._split = nested.hyper, nested.latent, len(nested.hyper)
        self._shifts = gaussian.root.T @ nested.shift_rates
        self._order = np.argsort(np.r_[nested.hyper, nested.latent])

    def apply(self, white: Array) -> Array:
        hyper = white[: self._split]
        latent = self._solver.solve(white[self._split :] + hyper.dot(self._shifts))
        return np.concatenate([self._gaussian.root.dot(hyper), latent])[self._order]

    def pull(self, gradient: Array) -> Array:
        latent = self._solver.solve(gradient[self._latent], "T")
        hyper = gradient[self._hyper].dot(self._gaussian.root) + self._shifts.dot(latent)
        return np.concatenate([hyper, latent])

    def whiten(self, offset: Array) -> Array:
        return self._gaussian.whiten(offset[None])[0]

    def push(self, white: Array) -> Array:
        hyper, latent = white[: self._split], white[self._split :]
        hyper = np.linalg.solve(self._gaussian.root.T, hyper - self._shifts.dot(latent))
        return np.concatenate([hyper, self._upper.T @ latent])[self._order]

    @cached_property
    def _upper(self) -> Any:
        return self._gaussian.nested.factor.matrix()

    @cached_property
    def _solver(self) -> Any:
        # A prepared solver is many times faster for one vector than a triangular solve.
        return symmetric_lu(self._upper, "NATURAL")

    def __getstate__(self) -> dict[str, Any]:
        """SuperLU cannot be sent to a worker process, so each one prepares its own."""
        return {name: value for name, value in vars(self).items() if name != "_solver"}
