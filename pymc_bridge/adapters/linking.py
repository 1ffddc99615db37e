"""Compile so that a seed fixes the result, whatever PyTensor's cache holds.

Under fastmath, new code rounds unlike the same code read from the cache, and chains magnify that.
"""

from typing import Any

import pytensor
from pytensor.compile.mode import Mode, get_mode
from pytensor.link.numba import NumbaLinker


class _ExactLinker(NumbaLinker):
    """A linker travels with its function, so other processes compile the same code."""

    def make_all(self, *arguments: Any, **options: Any) -> Any:
        with pytensor.config.change_flags(numba__fastmath=False):
            return super().make_all(*arguments, **options)


def repeatable(name: str | None = None) -> Mode:
    """Return the mode of this name, or else the user's default, without numba's fastmath."""
    mode = get_mode(name)
    if isinstance(mode.linker, NumbaLinker):
        return Mode(_ExactLinker(), mode.provided_optimizer)
    return mode
