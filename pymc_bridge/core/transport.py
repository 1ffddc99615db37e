"""Invertible maps from a distribution to a standard normal. Every proposal is one."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import linalg

from pymc_bridge.core.density import LOG_2PI, Array


class Transport(Protocol):
    """Both methods also return the log Jacobian determinant of `standardise`, for each row."""

    def standardise(self, points: Array, /) -> tuple[Array, Array]: ...

    def locate(self, white: Array, /) -> tuple[Array, Array]: ...


def log_standard_normal(white: Array) -> Array:
    return -(np.einsum("ij,ij->i", white, white) + white.shape[1] * LOG_2PI) / 2


@dataclass(frozen=True)
class Chain:
    """Standardise with each link in turn."""

    links: tuple[Transport, ...]

    def standardise(self, points: Array) -> tuple[Array, Array]:
        total = np.zeros(len(points))
        for link in self.links:
            points, log_det = link.standardise(points)
            total += log_det
        return points, total

    def locate(self, white: Array) -> tuple[Array, Array]:
        total = np.zeros(len(white))
        for link in reversed(self.links):
            white, log_det = link.locate(white)
            total += log_det
        return white, total


@dataclass(frozen=True)
class Split:
    """One transport for the first `at` coordinates, and another for the rest."""

    at: int
    head: Transport
    tail: Transport

    def standardise(self, points: Array) -> tuple[Array, Array]:
        head, tail = np.hsplit(points, [self.at])
        return _joined(self.head.standardise(head), self.tail.standardise(tail))

    def locate(self, white: Array) -> tuple[Array, Array]:
        head, tail = np.hsplit(white, [self.at])
        return _joined(self.head.locate(head), self.tail.locate(tail))


def _joined(head: tuple[Array, Array], tail: tuple[Array, Array]) -> tuple[Array, Array]:
    return np.hstack([head[0], tail[0]]), head[1] + tail[1]


@dataclass(frozen=True)
class Affine:
    """x = centre + scales * (lower @ w), where no `lower` means no correlation."""

    centre: Array
    scales: Array
    lower: Array | None = None

    def standardise(self, points: Array) -> tuple[Array, Array]:
        white = (points - self.centre) / self.scales
        if self.lower is not None:
            white = linalg.solve_triangular(self.lower, white.T, lower=True, check_finite=False).T
        return white, self._log_det(len(points))

    def locate(self, white: Array) -> tuple[Array, Array]:
        mixed = white if self.lower is None else white @ self.lower.T
        return self.centre + self.scales * mixed, self._log_det(len(white))

    def pull(self, gradients: Array) -> Array:
        """Turn gradients with respect to x into gradients with respect to w."""
        scaled = gradients * self.scales
        return scaled if self.lower is None else scaled @ self.lower

    def _log_det(self, rows: int) -> Array:
        diagonal = self.scales if self.lower is None else self.scales * np.diag(self.lower)
        return np.full(rows, -np.log(diagonal).sum())


@dataclass(frozen=True)
class HeavyTails:
    """Stretch the radius of the first `size` coordinates, to tails like a Student t's.

    The typical radius stays where it is. Smaller `degrees` are heavier.
    """

    size: int
    degrees: float

    def standardise(self, points: Array) -> tuple[Array, Array]:
        outer = (points[:, : self.size] ** 2).sum(axis=1) + 1e-300
        inner = self.degrees * np.log1p(outer / self._width)
        return self._rescaled(points, inner / outer), self._log_det(inner, outer)

    def locate(self, white: Array) -> tuple[Array, Array]:
        inner = (white[:, : self.size] ** 2).sum(axis=1) + 1e-300
        outer = self._width * np.expm1(inner / self.degrees)
        return self._rescaled(white, outer / inner), self._log_det(inner, outer)

    @property
    def _width(self) -> float:
        return float(self.size / np.expm1(self.size / self.degrees))

    def _rescaled(self, points: Array, squared_ratio: Array) -> Array:
        head, tail = np.hsplit(points, [self.size])
        return np.c_[head * np.sqrt(squared_ratio)[:, None], tail]

    def _log_det(self, inner: Array, outer: Array) -> Array:
        radial = np.log(self.degrees / (self._width + outer))
        return (self.size / 2 - 1) * np.log(inner / outer) + radial
