"""Read from the graph how the hyperparameters scale each latent variable, and compile that."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph import Apply, Variable

from pymc_bridge.adapters.graphs import (
    COMPILING,
    all_nodes,
    is_black_box,
    kind,
    nodes,
    plain,
    reached,
    substitute,
)
from pymc_bridge.adapters.linking import repeatable
from pymc_bridge.adapters.model.compiled import RowFunction
from pymc_bridge.adapters.model.space import Space
from pymc_bridge.core.density import Array, Failure
from pymc_bridge.core.transports.conditioned import Scaling
from pymc_bridge.errors import FitError, describe, logger

_LARGEST_GROUP = 16  # values that one matrix mixes
_ONE_BLOCK, _LARGEST_BLOCK = 32, 64  # values that are factorised together: of all variables, of one
# The places of location and scale among the parameters, and a stand-in variance for unit scale.
_FAMILIES = {
    "NormalRV": (0, 1, 1.0),
    "LogNormalRV": (0, 1, 1.0),
    "StudentTRV": (1, 2, 1.5),
    "LaplaceRV": (0, 1, 1.5),
    "LogisticRV": (0, 1, 3.0),
    "CauchyRV": (0, 1, 3.0),
}


@dataclass(frozen=True)
class _Latent:
    """Each row of `groups` holds coordinates, with a matrix of `precision` and of `multiplier`."""

    rv: Variable
    groups: Array
    precision: Variable
    mean: Variable
    multiplier: Variable

    @property
    def outputs(self) -> list[Variable]:
        return [self.precision, self.multiplier, (self.precision * self.mean[:, None]).sum(-1)]


def factor_rows(space: Space) -> tuple[Array, Array] | None:
    """Return the first and last coordinate of each row of each packed Cholesky factor."""
    rows = []
    for rv, block in zip(space.variables, space.blocks.values(), strict=True):
        if getattr(space.model.rvs_to_transforms[rv], "name", None) == "cholesky-cov-packed":
            order = np.arange(1, int((2 * block.shape[-1]) ** 0.5))
            for first in block.coordinates[:: block.shape[-1]]:
                rows += [(first + k * (k + 1) // 2, first + k * (k + 3) // 2) for k in order]
    return (np.array(rows)[:, 0], np.array(rows)[:, 1]) if rows else None


def find_scaling(space: Space) -> Scaling | None:
    """Return None unless some latent values have scales that the other variables set."""
    try:
        if scaling := _read_model(space):
            scaling.native()
    except Exception as error:  # Any graph may come, and this map is only ever a gain in speed.
        logger.info(f"No scales are read from the graph: {describe(error)}.")
        return None
    return scaling


def _read_model(space: Space) -> Scaling | None:
    if space.discrete or space.counted or pytensor.config.floatX != "float64":
        return None
    model, users = space.model, defaultdict(list)
    for node in nodes([*model.basic_RVs, *model.potentials]):
        for given in node.inputs if "Shape" not in kind(node).removeprefix("Specify")[:5] else ():
            users[given].append(node)
    found = [one for rv in space.variables if (one := _read(space, rv, users))]
    sources = {one.rv: set(reached(one.outputs, model.basic_RVs)) for one in found}
    # Of two variables that multiply each other, the shorter is taken to scale the longer.
    latents: list[_Latent] = []
    for one in sorted(found, key=lambda one: -one.groups.size):
        if not any(one.rv in sources[o.rv] or o.rv in sources[one.rv] for o in latents):
            latents.append(one)
    scaled = [one for one in latents if sources[one.rv] and one.groups.size > 2]
    outputs = [output for one in scaled for output in one.outputs]
    if not scaled or any(map(is_black_box, all_nodes(outputs, model.basic_RVs))):
        return None
    if sum(one.groups.size for one in latents) <= _ONE_BLOCK:
        return _compiled(space, latents, [sum(one.groups.size for one in latents)])
    blocks = []
    for one in scaled:
        count, size = one.groups.shape
        is_whole = size == 1 and count <= _LARGEST_BLOCK and _is_mixed(one.rv, users)
        blocks += [count] if is_whole else [size] * count
    return _compiled(space, scaled, blocks)


def _is_mixed(variable: Variable, users: Mapping[Variable, list[Apply]]) -> bool:
    """Tell whether a matrix or a running sum joins the values, which indexing does not."""
    return any(
        kind(node) in ("Dot", "CumOp", "Sum")
        or ("Subtensor" not in kind(node) and _is_mixed(node.outputs[-1], users))
        for node in users[variable]
    )


def _read(space: Space, rv: Variable, users: Mapping[Variable, list[Apply]]) -> _Latent | None:
    block, family = space.blocks[rv.name], kind(rv.owner)
    transform = getattr(space.model.rvs_to_transforms[rv], "name", None)
    index = block.coordinates.reshape(block.shape)
    if (
        plain(rv) is not rv
        or not index.size
        or transform != ("log" if family == "LogNormalRV" else None)
    ):
        return None
    if family in _FAMILIES:
        *places, variance = _FAMILIES[family]
        parameters = rv.owner.op.dist_params(rv.owner)
        mean, scale = (
            pt.broadcast_to(parameters[int(k)], block.shape).reshape((-1, 1)) for k in places
        )
        groups, precision = index.reshape(-1, 1), (scale**-2.0 / variance)[:, None]
    elif family == "MvNormalRV" and block.shape[-1] <= _LARGEST_GROUP:
        (mean, covariance), size = rv.owner.op.dist_params(rv.owner), block.shape[-1]
        if not all(covariance.type.broadcastable[:-2]):
            return None
        groups, mean = (
            index.reshape(-1, size),
            pt.broadcast_to(mean, block.shape).reshape((-1, size)),
        )
        precision = pt.broadcast_to(
            pt.linalg.inv(covariance.reshape((size, size))), (*groups.shape, size)
        )
    else:
        return None
    identity = np.tile(np.eye(groups.shape[1]), (len(groups), 1, 1))
    latent = _Latent(rv, groups, precision, mean, pt.as_tensor(identity))
    return latent if transform else _multiplied(space, latent, index, users)


def _multiplied(
    space: Space, latent: _Latent, index: Array | None, users: Mapping[Variable, list[Apply]]
) -> _Latent:
    """Follow a variable through the products that make it an effect.

    `index` says which coordinate stands at each place. After indexing, only scalars can follow.
    """
    current = latent.rv
    while len(users[current]) == 1:
        (node,) = users[current]
        operation, others = kind(node), [given for given in node.inputs if given is not current]
        is_random = bool(reached(others, space.variables))
        if operation == "DimShuffle":
            if index is not None:
                index = index.transpose([*node.op.shuffle, *node.op.drop]).reshape(
                    [1 if axis == "x" else index.shape[axis] for axis in node.op.new_order]
                )
        elif operation in ("Mul", "TrueDiv") and len(others) == 1 and is_random:
            (other,), is_divisor = others, operation == "TrueDiv"
            if is_divisor and node.inputs[0] is not current:
                break
            factor = 1 / other if is_divisor else other
            if all(other.type.broadcastable):
                factor = factor.reshape(())
            elif index is None or any(
                n == 1 and not b for n, b in zip(index.shape, other.type.broadcastable, strict=True)
            ):
                break
            else:
                places = np.argsort(index.ravel())[latent.groups - index.min()]
                factor = pt.broadcast_to(factor, index.shape).ravel()[places][..., None]
            latent = replace(latent, multiplier=latent.multiplier * factor)
        elif operation == "Dot" and is_random:
            if index is None or not (mixed := _through_matrix(space, latent, index, node, current)):
                break
            latent = mixed
        elif operation in ("Mul", "Dot") or (
            operation.endswith("Subtensor") or operation.endswith("Subtensor1")
        ):
            if is_random or "Inc" in operation:
                break
            index = None
        elif operation not in ("Identity", "SpecifyShape", "ViewOp"):
            break
        current = node.outputs[0]
    return latent


def _through_matrix(
    space: Space, latent: _Latent, index: Array, node: Apply, current: Variable
) -> _Latent | None:
    """Group the values that one square matrix mixes, such as a Cholesky factor of correlations."""
    is_left = node.inputs[0] is current
    matrix = node.inputs[1].T if is_left else node.inputs[0]
    groups = np.atleast_2d(index if is_left else index.T)
    if matrix.ndim != 2 or groups.ndim != 2 or latent.groups.shape[1] > 1:
        return None
    size, rows = groups.shape[1], groups - index.min()
    (shape,) = space.evaluator(space.model.replace_rvs_by_values([matrix.shape]))(space.start)
    if not 1 < size <= _LARGEST_GROUP or tuple(shape) != (size, size):
        return None
    precision, multiplier = (
        own.ravel()[rows][:, None] for own in (latent.precision, latent.multiplier)
    )
    return _Latent(
        latent.rv, groups, np.eye(size) * precision, latent.mean.ravel()[rows], matrix * multiplier
    )


@dataclass(frozen=True)
class _Function:
    """Compiled on first use, with numba, whatever backend the model has."""

    flat: Variable
    result: Variable
    width: int

    @cached_property
    def _rows(self) -> RowFunction:
        with COMPILING:
            outputs = [pt.constant(0.0, dtype="float64"), self.result]
            function = pm.compile([self.flat], outputs, mode=repeatable("NUMBA"))
            return RowFunction(function, self.width)

    def native(self) -> tuple[int, int]:
        if (found := self._rows.native(self.width)) is None:
            raise FitError("the scales of the latent values cannot be compiled")
        return found.address, found.arguments.ctypes.data

    def evaluate(self, rows: Array) -> Array:
        return self._rows.rows(rows, True, Failure())[1]


def _compiled(space: Space, latents: list[_Latent], blocks: list[int]) -> Scaling:
    model, own = space.model, {one.rv for one in latents}
    latent = np.concatenate([one.groups.ravel() for one in latents])
    hyper, pairs, first = np.setdiff1d(np.arange(space.size), latent), [], 0
    for one in latents:
        members = first + np.arange(one.groups.size).reshape(one.groups.shape)
        pairs.append(np.reshape(np.broadcast_arrays(members[..., None], members[:, None]), (2, -1)))
        first += one.groups.size
    rows, columns = np.hstack(pairs)
    parts = [one.outputs[k].ravel().astype("float64") for k in range(3) for one in latents]
    (joined,) = model.replace_rvs_by_values([pt.concatenate(parts)])
    width = len(hyper) + 2 * len(rows) + len(latent)
    flat, given, values = pt.dvector(), pt.vector(shape=(len(hyper),)), {}
    for rv, block in zip(space.variables, space.blocks.values(), strict=True):
        start = int(np.searchsorted(hyper, block.span.start))
        value = (
            pt.zeros(block.shape) if rv in own else given[start : start + len(block.coordinates)]
        )
        values[model.rvs_to_values[rv]] = pt.specify_shape(value.reshape(block.shape), block.shape)
    (joined,) = substitute([joined], values)
    pulled = pt.grad(
        None, given, known_grads={joined: flat[len(hyper) :]}, disconnected_inputs="ignore"
    )
    leading = pt.specify_shape(flat[: len(hyper)], len(hyper))
    function = _Function(
        flat, substitute([pt.concatenate([joined, pulled])], {given: leading})[0], width
    )
    scalers = set(reached([output for one in latents for output in one.outputs], model.free_RVs))
    shifts = [
        space.blocks[rv.name].coordinates for rv in space.variables if rv not in scalers | own
    ]
    shifts = [np.empty(0, int), *sorted(shifts, key=len)]
    return Scaling(
        hyper,
        latent,
        np.array(blocks),
        rows,
        columns,
        np.concatenate(shifts),
        function.native,
        function.evaluate,
    )
