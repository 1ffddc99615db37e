"""Square roots R of a covariance, for one vector at a time: what a sampler needs of a metric."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import sparse

from pymc_bridge.core.approximation import Gaussian
from pymc_bridge.core.compiling import compiled
from pymc_bridge.core.density import Array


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
        self._upper = nested.factor.matrix()
        above = sparse.triu(self._upper, 1, format="csr")
        split, diagonal = len(nested.hyper), self._upper.diagonal()
        self._arrays = (
            np.r_[nested.hyper, nested.latent],
            np.ascontiguousarray(np.c_[gaussian.root.T, gaussian.root.T @ nested.shift_rates]),
            np.r_[np.zeros(split), above.indptr].astype(np.uint32),
            (split + above.indices).astype(np.uint32),
            above.data / np.repeat(diagonal, np.diff(above.indptr)),
            np.r_[np.ones(split), 1 / diagonal],
        )

    def apply(self, white: Array) -> Array:
        return _apply(white.astype(float), *self._arrays)

    def pull(self, gradient: Array) -> Array:
        return _pull(gradient.astype(float), *self._arrays)

    def whiten(self, offset: Array) -> Array:
        return self._gaussian.whiten(offset[None])[0]

    def push(self, white: Array) -> Array:
        nested, gradient = self._gaussian.nested, np.empty(len(white))
        hyper, latent = np.split(white, [len(nested.hyper)])
        direct = np.linalg.solve(self._gaussian.root.T, hyper)
        gradient[nested.hyper] = direct - nested.shift_rates @ latent
        gradient[nested.latent] = latent @ self._upper
        return gradient


@compiled
def _apply(
    white: Array,
    places: Array,
    by_hyper: Array,
    row_starts: Array,
    columns: Array,
    entries: Array,
    scales: Array,
) -> Array:
    """Move everything with the hyperparameters, then substitute back through the factor."""
    split, offset = len(by_hyper), np.empty(len(white))
    solved = np.dot(white[:split], by_hyper)
    for i in range(len(white) - 1, split - 1, -1):
        total = (solved[i] + white[i]) * scales[i]
        for k in range(row_starts[i], row_starts[i + 1]):
            total -= entries[k] * solved[columns[k]]
        solved[i] = total
    for i, place in enumerate(places):
        offset[place] = solved[i]
    return offset


@compiled
def _pull(
    gradient: Array,
    places: Array,
    by_hyper: Array,
    row_starts: Array,
    columns: Array,
    entries: Array,
    scales: Array,
) -> Array:
    """The transpose of `_apply`."""
    pulled = np.empty(len(gradient))
    for i, place in enumerate(places):
        pulled[i] = gradient[place]
    for i in range(len(pulled)):
        own = pulled[i]
        for k in range(row_starts[i], row_starts[i + 1]):
            pulled[columns[k]] -= entries[k] * own
        pulled[i] = own * scales[i]
    for i, total in enumerate(np.dot(by_hyper, pulled)):
        pulled[i] = total
    return pulled
