"""Small operations on PyTensor graphs. Nothing here calls a compiler."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.pytensorf import replace_vars_in_graphs
from pytensor.compile.mode import Mode
from pytensor.graph import Apply, Variable, rewrite_graph, vectorize_graph
from pytensor.graph.traversal import ancestors

from pymc_bridge.core.density import Array

Evaluator = Callable[..., list[Array]]


def substitute(outputs: Sequence[Variable], values: Mapping[Variable, Variable]) -> list[Variable]:
    """Return copies of `outputs` with variables replaced. The originals are left as they are."""
    named = {old: _like(old, new) for old, new in values.items()}
    return list(replace_vars_in_graphs(outputs, named))


def _like(old: Variable, new: Variable) -> Variable:
    if not _has_dims(old):
        return new
    from pytensor.xtensor import as_xtensor  # On PyMC 5 this import warns, so only pm.dims pays.

    return as_xtensor(plain(new), dims=old.type.dims)


def _has_dims(variable: Variable) -> bool:
    return hasattr(variable.type, "dims")


def plain(variable: Variable) -> Variable:
    """Drop the named dimensions of a `pm.dims` variable."""
    return variable.values if _has_dims(variable) else variable


def interpret(
    inputs: Sequence[Variable], outputs: Sequence[Variable], batched: bool = False
) -> Evaluator:
    """Evaluate a graph with NumPy; if `batched`, over a leading axis of every input.

    `inputs` may be inner nodes, such as random variables: the graph is cut there. In a batch, an
    input with one row stands for all rows.
    """
    tensors = [pt.tensor(dtype=old.type.dtype, shape=old.type.shape) for old in inputs]
    graph = substitute(
        [plain(output) for output in outputs], dict(zip(inputs, tensors, strict=True))
    )
    if any(map(_has_dims, ancestors(graph))):
        graph = rewrite_graph(graph, include=("lower_xtensor", "canonicalize"))
    if batched:
        stacks = [pt.tensor(dtype=t.type.dtype, shape=(None, *t.type.shape)) for t in tensors]
        graph, tensors = vectorize_graph(graph, dict(zip(tensors, stacks, strict=True))), stacks
    function = pytensor.function(
        tensors,
        graph,
        mode=Mode("py", None),
        on_unused_input="ignore",
        allow_input_downcast=True,
        accept_inplace=True,
    )

    def stretched(*arrays: Array) -> list[Array]:
        rows = max(map(len, arrays))
        return list(function(*(np.broadcast_to(a, (rows, *a.shape[1:])) for a in arrays)))

    return stretched if batched else function


def reached(outputs: Iterable[Variable], stops: Iterable[Variable]) -> list[Variable]:
    """Return those of `stops` that `outputs` depend on with no other of them in between."""
    stops = list(stops)
    found = set(ancestors(list(outputs), blockers=stops))
    return [stop for stop in stops if stop in found]


def kind(node: Apply) -> str:
    """Name a node's operation, looking through elementwise, batched and named-dims wrappers."""
    op = getattr(node.op, "core_op", node.op)
    return type(getattr(op, "scalar_op", op)).__name__


def nodes(outputs: Iterable[Variable], stops: Iterable[Variable] = ()) -> list[Apply]:
    """Return the nodes that compute `outputs` from `stops`, in a fixed order."""
    stops = set(stops)
    found = (variable for variable in ancestors(list(outputs), stops) if variable not in stops)
    return list(dict.fromkeys(variable.owner for variable in found if variable.owner))


def any_nan(variables: Iterable[Variable]) -> Variable:
    return pt.any([np.array(False), *(pt.isnan(plain(variable)).any() for variable in variables)])


def is_random(node: Apply) -> bool:
    return hasattr(node.op, "rng_params")
