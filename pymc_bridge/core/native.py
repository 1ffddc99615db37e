"""Compiled code that calls other compiled code by address, with no Python in between.

A kernel is a function of (values, tape, arrays, is_forward) that returns a float. It works in place
on the vector `values`, may keep what it likes in the vector `tape`, and finds its constants in the
`Table` at the address `arrays`. One signature for all lets any sequence of them run with no
further compiling.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from pymc_bridge.core.density import Array

VECTOR = types.Array(types.float64, 1, "C")
WORTH_A_THREAD = 100_000  # values: about a millisecond, or ten times what starting one takes
_THREADS = min(4, numba.config.NUMBA_NUM_THREADS)
_KERNEL = types.float64(VECTOR, VECTOR, types.int64, types.boolean)
_SUMS_IN_ANY_ORDER = {"reassoc", "contract"}


def compiled(function: Any, compiler: Any = numba.njit, **options: Any) -> Any:
    """Compile once for each installation."""
    options |= {"error_model": "numpy"} | ({"nogil": True} if compiler is numba.njit else {})
    try:
        return compiler(cache=True, **options)(function)
    except RuntimeError:  # Nowhere to write a cache, as in a read-only container.
        return compiler(**options)(function)


def kernel(function: Any) -> Any:
    """Compile a function that only compiled code calls."""
    unwrapped = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return compiled(function, fastmath=_SUMS_IN_ANY_ORDER, **unwrapped)


@cache
def kernel_address(function: Any) -> int:
    return entry_point(function.get_compile_result(_KERNEL))


def entry_point(result: Any) -> int:
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_func_name))


class Table:
    """Arrays of one or two axes, which compiled code finds at `address` by their place."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        self.arrays = [
            np.ascontiguousarray(a, np.float64 if a.dtype.kind == "f" else np.int64)
            for a in map(np.asarray, arrays)
        ]
        self.rows = np.array([(a.ctypes.data, len(a), a.shape[-1]) for a in self.arrays], np.int64)
        self.address = self.rows.ctypes.data

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self.arrays,)  # Addresses mean nothing in a copy.


def _array(context: Any, builder: Any, kind: Any, address: Any, shape: Sequence[Any]) -> Any:
    array, item = context.make_array(kind)(context, builder), context.get_constant(types.intp, 8)
    strides = [builder.mul(shape[1], item), item] if kind.ndim == 2 else [item]
    data = builder.inttoptr(address, array.data.type)
    context.populate_array(
        array, data=data, shape=shape, strides=strides, itemsize=item, meminfo=None
    )
    return array._getvalue()


def words(builder: Any, address: Any, first: Any, count: int) -> list[Any]:
    """Generate the code that loads `count` integers, from place `first` at `address`."""
    start = builder.gep(builder.inttoptr(address, address.type.as_pointer()), [first])
    return [builder.load(builder.gep(start, [address.type(k)])) for k in range(count)]


def _reader(kind: Any) -> Callable[[int, int], Array]:
    def generate(context: Any, builder: Any, _: Any, given: Any) -> Any:
        address, *shape = words(builder, given[0], builder.mul(given[1], given[1].type(3)), 3)
        return _array(context, builder, kind, address, shape[: kind.ndim])

    return intrinsic(lambda _, table, place: (kind(types.int64, types.int64), generate))


floats, matrix = _reader(VECTOR), _reader(VECTOR.copy(ndim=2))
integers = _reader(types.Array(types.int64, 1, "C"))
# An unsigned index is not tested for counting from the end, so sparse loops take half the time.
indices = _reader(types.Array(types.uint64, 1, "C"))
steps_in = _reader(types.Array(types.int64, 2, "C"))


@intrinsic
def part(_: Any, vector: Any, start: Any, size: Any) -> Any:
    """A slice that compiles quickly, and counts no references."""

    def generate(context: Any, builder: Any, _: Any, given: Any) -> Any:
        data = context.make_array(vector)(context, builder, given[0]).data
        address = builder.ptrtoint(builder.gep(data, [given[1]]), given[1].type)
        return _array(context, builder, VECTOR, address, [given[2]])

    return VECTOR(vector, types.int64, types.int64), generate


def generate_call(context: Any, builder: Any, signature: Any, address: Any, given: Any) -> Any:
    """Generate a call of a compiled function. Return its status and its result."""
    kind = context.call_conv.get_function_type(signature.return_type, signature.args)
    function = builder.inttoptr(address, kind.as_pointer())
    convention = context.call_conv
    return convention.call_function(builder, function, signature.return_type, signature.args, given)


@intrinsic
def call(_: Any, address: Any, values: Any, tape: Any, arrays: Any, is_forward: Any) -> Any:
    """Call the kernel at `address`."""

    def generate(context: Any, builder: Any, _: Any, given: Any) -> Any:
        return generate_call(context, builder, _KERNEL, given[0], given[1:])[1]

    return types.float64(types.int64, *_KERNEL.args), generate


@compiled
def run(steps: Array, values: Array, tape: Array) -> float:
    """Each step holds a kernel's address, its span of `values` and of `tape`, and its table."""
    total = 0.0
    for k in range(len(steps)):
        own, kept = part(values, steps[k, 1], steps[k, 2]), part(tape, steps[k, 3], steps[k, 4])
        total += call(steps[k, 0], own, kept, steps[k, 5], True)
    return total


def run_rows(
    address: int, arrays: int, rows: Array, tapes: Array, work: float, is_forward: bool = True
) -> Array:
    """Run one kernel on each row. `tapes` has a row for each, or one for all to overwrite."""
    results = np.empty(len(rows))

    def run_part(span: slice) -> None:
        own = tapes[span] if len(tapes) == len(rows) else np.empty_like(tapes)
        _run_rows(address, arrays, rows[span], own, is_forward, results[span])

    in_parts(run_part, len(rows), work)
    return results


def in_parts(function: Callable[[slice], None], count: int, work: float) -> None:
    """Call `function` on all `count` rows, or on a part in each thread if that is worth it."""
    if count * work < WORTH_A_THREAD:
        function(slice(None))
    else:
        step = -(-count // _THREADS)
        in_threads(function, [slice(at, at + step) for at in range(0, count, step)])


def in_threads(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Each thread keeps the caller's NumPy error state."""
    with ThreadPoolExecutor(_THREADS) as pool:
        running = [pool.submit(copy_context().run, function, item) for item in items]
        return [future.result() for future in running]


@compiled
def _run_rows(
    address: int, arrays: int, rows: Array, tapes: Array, is_forward: bool, results: Array
) -> None:
    size, length = rows.shape[1], tapes.shape[1]
    for n in range(len(rows)):
        tape = part(tapes, length * min(n, len(tapes) - 1), length)
        results[n] = call(address, part(rows, n * size, size), tape, arrays, is_forward)


@kernel
def clip(value: float, limit: float) -> float:
    return limit if value > limit else -limit if value < -limit else value
