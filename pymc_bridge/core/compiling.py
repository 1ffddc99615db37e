"""Numba, for the few loops that NumPy cannot run as whole arrays."""

from typing import Any

import numba


def compiled(function: Any) -> Any:
    """Compile once for each installation."""
    try:
        return numba.njit(function, cache=True, error_model="numpy")
    except RuntimeError:  # Nowhere to write a cache, as in a read-only container.
        return numba.njit(function, error_model="numpy")
