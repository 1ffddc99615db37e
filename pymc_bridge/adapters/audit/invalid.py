"""Parameter values that a distribution rejects, such as a negative scale.

They are cut out of the prior. A value that merely gives the data zero likelihood is not.
"""

from collections.abc import Iterator

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Variable

from pymc_bridge.adapters.audit.terms import Restriction
from pymc_bridge.adapters.graphs import any_nan, is_random, kind, nodes, plain, reached
from pymc_bridge.adapters.space import Space
from pymc_bridge.core.density import Array

_MAX_SUSPECTS = 128
_ROUNDING = 1e-12
_CONJUNCTIONS = {
    "All",
    "AND",
    "MakeVector",
    "DimShuffle",
    "Cast",
    "Join",
    "ScalarFromTensor",
    "TensorFromScalar",
}


def failing_conditions(space: Space, probes: Array) -> list[Restriction]:
    """Return the conditions on parameters that some probe breaks."""
    suspects = probes[~np.isfinite(space.density().values(probes))][:_MAX_SUSPECTS]
    if not len(suspects):
        return []
    model, found = space.model, []
    terms = model.logp(model.basic_RVs, jacobian=False, sum=False)
    for rv, term in zip(model.basic_RVs, terms, strict=True):
        for condition in _conditions(space, rv, term):
            sources = reached([condition], [*model.value_vars, model.rvs_to_values[rv]])
            if sources and model.rvs_to_values[rv] not in sources:
                found.append((rv, condition.all(), sources))
    held = np.all(list(space.evaluate([condition for _, condition, _ in found], suspects)), axis=0)
    return [
        Restriction(
            tuple(model.values_to_rvs[source].name for source in sources),
            f"some prior values are invalid as parameters of {rv.name!r}",
            term=pt.switch(condition, 0.0, -np.inf),
        )
        for (rv, condition, sources), holds in zip(found, held, strict=True)
        if not holds
    ]


def _conditions(space: Space, rv: Variable, term: Variable) -> Iterator[Variable]:
    for node in nodes([term]):
        if kind(node) == "CheckParameterValue":
            for condition in node.inputs[1:]:
                yield from _relaxed(condition)
        elif kind(node) == "Cholesky":
            yield _semidefinite(node.inputs[0])
    numeric = [plain(i) for i in rv.owner.inputs if getattr(i, "dtype", "").startswith("float")]
    for parameter in numeric:
        negative = [
            (plain(node.inputs[0]) < -_ROUNDING).any()
            for node in nodes([parameter], space.model.basic_RVs)
            if kind(node) in ("Log", "Sqrt", "Pow")
        ]
        # A parameter that holds a component distribution has no value of its own.
        if negative and not any(map(is_random, nodes([parameter], space.model.basic_RVs))):
            undefined = pt.isnan(parameter).any() & pt.any(negative)
            yield space.model.replace_rvs_by_values([~undefined])[0]


def _relaxed(condition: Variable) -> Iterator[Variable]:
    """Split a check into parts that underflow and overflow in a vague prior's tails cannot fail."""
    node = condition.owner
    operation = kind(node) if node else ""
    if operation in _CONJUNCTIONS:
        for part in node.inputs:
            yield from _relaxed(part)
    elif operation in ("GT", "GE", "LT", "LE"):
        larger, smaller = node.inputs if operation[0] == "G" else node.inputs[::-1]
        yield ~(larger < smaller - _ROUNDING)
    elif node:
        yield condition.all() | any_nan(_numbers(node))


def _numbers(node: Apply) -> list[Variable]:
    """Return the floating-point inputs at the root of a logical expression."""
    found = []
    for variable in node.inputs:
        if getattr(variable, "dtype", "").startswith("float"):
            found.append(variable)
        elif variable.owner and getattr(variable, "dtype", "") == "bool":
            found += _numbers(variable.owner)
    return found


def _semidefinite(matrix: Variable) -> Variable:
    finite = pt.switch(pt.isnan(matrix) | pt.isinf(matrix), 0, matrix)
    values = pt.vectorize(lambda one: pt.linalg.eigh(one)[0], "(n,n)->(n)")(finite)
    return (values.min(-1) >= -1e-9 * pt.abs(values).max(-1)) | pt.neq(finite, matrix).any()
