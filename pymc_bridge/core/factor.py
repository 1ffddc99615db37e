"""Sparse factorisation of precision matrices, many of one pattern at a time."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import SuperLU, splu, spsolve_triangular

from pymc_bridge.core.density import Array, chunks

_SMALLEST_PIVOT = 1e-11
_NEGLIGIBLE = 1e-4
_EXACT_VARIANCES = 3000
_VARIANCE_DRAWS = 1000


def _symmetric_lu(matrix: sparse.csc_array, ordering: str) -> SuperLU:
    # With no pivoting, LU is LDL'. Panels of one column are 15 times faster at this sparsity.
    options = {"SymmetricMode": True, "Equil": False}
    return splu(matrix, ordering, diag_pivot_thresh=0, relax=1, panel_size=1, options=options)


def elimination_order(pattern: sparse.csc_array) -> tuple[Array, int]:
    """Order a symmetric pattern to keep its factor sparse. Return the factor's size too."""
    degree = np.diff(pattern.indptr)
    dominant = sparse.csc_array(pattern.astype(bool) + sparse.diags_array(degree + 1.0))
    # Minimum degree is quadratic in rows that touch everything, and would put them last anyway.
    dense = degree > 10 * np.sqrt(len(degree))
    order = np.flatnonzero(~dense)
    if len(order):
        order = order[np.argsort(_symmetric_lu(dominant[order][:, order], "MMD_AT_PLUS_A").perm_c)]
    order = np.r_[order, np.flatnonzero(dense)]
    return order, _symmetric_lu(dominant[order][:, order], "NATURAL").L.nnz


def _decompose(
    pattern: sparse.csc_array, entries: Array
) -> tuple[sparse.csc_array, sparse.csc_array, Array] | None:
    """Return the block-diagonal matrix of a batch, its L and its pivots; None at a zero pivot."""
    count, size = len(entries), pattern.shape[0]
    offsets = np.arange(count)[:, None]
    indices = (pattern.indices + size * offsets).ravel()
    indptr = np.r_[(pattern.indptr[:-1] + pattern.nnz * offsets).ravel(), entries.size]
    matrix = sparse.csc_array((entries.ravel(), indices, indptr), (count * size,) * 2)
    if not size:
        return matrix, matrix, np.ones((count, 0))
    try:
        lu = _symmetric_lu(matrix, "NATURAL")
    except RuntimeError:
        return None
    lower, pivots = lu.L, lu.U.diagonal().reshape(count, size)
    lower.sort_indices()
    sound = (lu.perm_r == np.arange(count * size)).all() and np.isfinite(pivots).all()
    return (matrix, lower, pivots) if sound else None


class Factor:
    """Roots R, with R'R = H, of a batch of matrices H whose `entries` fill one `pattern`.

    Methods take one row for each matrix, or any number of rows if there is one matrix.
    Where H is not positive definite, `definite` is false and the root is that of a positive
    definite neighbour, which still gives an uphill Newton step and a valid proposal.
    """

    def __init__(self, pattern: sparse.csc_array, entries: Array) -> None:
        size = pattern.shape[0]
        columns = np.repeat(np.arange(size), np.diff(pattern.indptr))
        on_diagonal = pattern.indices == columns
        finite = np.isfinite(entries)
        diagonal = np.abs(np.where(finite, entries, 0)[:, on_diagonal])
        self.scales = np.where(diagonal > 1e-280, diagonal, 1.0) ** -0.5
        with np.errstate(all="ignore"):
            scaled = entries * self.scales[:, pattern.indices] * self.scales[:, columns]
        scaled = np.nan_to_num(scaled).clip(-1e6, 1e6)
        # Rounding-sized and uneven, so that no pivot is exactly zero. It cannot pass for definite.
        scaled[:, on_diagonal] += np.linspace(1e-14, 1e-13, size)

        parts = _decompose(pattern, scaled)
        if parts is None:
            # One hopeless matrix must not change the result for the others.
            hopeless = np.array([_decompose(pattern, row[None]) is None for row in scaled])
            scaled[hopeless], finite[hopeless] = on_diagonal, False
            parts = _decompose(pattern, scaled)
        assert parts is not None
        self._matrix, self._lower, pivots = parts
        self.definite = finite.all(axis=1) & (pivots > _SMALLEST_PIVOT).all(axis=1)
        self._roots = np.sqrt(np.maximum(np.abs(pivots), _SMALLEST_PIVOT))
        self.log_diagonal = np.log(self._roots / self.scales)
        self.log_det = self.log_diagonal.sum(axis=1)

    def whiten(self, offsets: Array) -> Array:
        """Return R x."""
        return self._roots * self._rows(
            self._lower.T @ self._columns(offsets / self.scales), offsets
        )

    def colour(self, white: Array) -> Array:
        """Return the x that solves R x = u."""
        return self.scales * self._solve(self._lower.T, white / self._roots, lower=False)

    def pull(self, gradients: Array) -> Array:
        """Turn gradients with respect to x into gradients with respect to R x."""
        return self._solve(self._lower, gradients * self.scales, lower=True) / self._roots

    def matrix(self) -> sparse.csc_array:
        """Return R itself, for one matrix."""
        left, right = sparse.diags_array(self._roots[0]), sparse.diags_array(1 / self.scales[0])
        return sparse.csc_array(left @ self._lower.T @ right)

    def inverses(self, most: int) -> sparse.csr_array | None:
        """Return every inverse of R, less its negligible entries, as one block-diagonal matrix.

        Give up, with None, if they hold more than `most` entries each.
        """
        size, upper = self.scales.shape[1], sparse.triu(self._lower.T, 1, format="coo")
        inverse = sparse.eye_array(self.scales.size, format="csr")
        # Join the inverses of neighbouring diagonal blocks, doubling their size each time.
        levels = np.frexp((upper.row % size) ^ (upper.col % size))[1]
        for level in np.unique(levels):
            entries = upper.data * (levels == level)
            corners = sparse.csr_array((entries, upper.coords), upper.shape)
            corners.eliminate_zeros()
            inverse -= inverse @ corners @ inverse
            inverse.data[np.abs(inverse.data) < _NEGLIGIBLE] = 0
            inverse.eliminate_zeros()
            if inverse.nnz > most * len(self.scales):
                return None
        left, right = (sparse.diags_array(d.ravel()) for d in (self.scales, 1 / self._roots))
        return left @ inverse @ right

    def variances(self) -> Array:
        """Return the diagonal of the inverse, for one matrix."""
        size = self.scales.shape[1]
        total = np.zeros(size)
        if size <= _EXACT_VARIANCES:
            for part in chunks(size, size):
                units = np.arange(size)[part, None] == np.arange(size)
                total += (self.colour(units) ** 2).sum(axis=0)
            return total
        # Conditional variance plus the sampled variance of the conditional mean: linear in size.
        rng = np.random.default_rng(0)
        for part in chunks(_VARIANCE_DRAWS, size):
            white = rng.standard_normal((len(range(_VARIANCE_DRAWS)[part]), size))
            draws = self.colour(white) / self.scales
            total += ((draws - (self._matrix @ draws.T).T) ** 2).sum(axis=0)
        return self.scales[0] ** 2 * (1 + total / _VARIANCE_DRAWS)

    def _solve(self, triangle: sparse.sparray, rows: Array, lower: bool) -> Array:
        if not rows.size:
            return rows
        columns = self._columns(rows)
        return self._rows(spsolve_triangular(triangle, columns, lower, unit_diagonal=True), rows)

    def _columns(self, rows: Array) -> Array:
        return rows.T if len(self.scales) == 1 else rows.reshape(-1, 1)

    def _rows(self, columns: Array, like: Array) -> Array:
        return columns.T.reshape(like.shape)
