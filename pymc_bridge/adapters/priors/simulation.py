"""Draws of part of the prior on the sampler's scale, with a weight for what restricts it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.pytensorf import compile as compile_random
from pymc.pytensorf import replace_rng_nodes
from pytensor.graph import Variable
from pytensor.tensor.random.op import RandomVariable

from pymc_bridge.adapters.graphs import (
    COMPILING,
    all_nodes,
    interpret,
    is_black_box,
    is_random,
    kind,
    nodes,
    plain,
    reached,
    substitute,
)
from pymc_bridge.adapters.linking import repeatable
from pymc_bridge.adapters.model.space import Space
from pymc_bridge.core.density import Array

Simulator = Callable[[int], tuple[Array, Array]]

_MOST_VALUES, _MOST_SINGLE_DRAWS = 50_000_000, 1_000_000  # a second or two


def prior_simulator(
    space: Space, variables: Sequence[Variable], log_weight: Variable, rng: np.random.Generator
) -> tuple[Simulator, int]:
    """Return a function from a count to that many log weights and points, and the most to ask.

    The weight is zero where a transform or a distribution refuses the values, and NaN where the
    user's own operation may have been the one to refuse.
    """
    model, values = space.model, {}
    for rv in variables:
        transform = model.rvs_to_transforms[rv]
        value = pt.specify_shape(rv, space.blocks[rv.name].user_shape) if plain(rv) is rv else rv
        value = value if transform is None else transform.forward(value, *rv.owner.inputs)
        values[model.rvs_to_values[rv]] = value
    point = pt.concatenate([plain(value).ravel() for value in values.values()])
    outputs = [substitute([log_weight], values)[0], point]
    data = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
    refused = np.nan if any(map(is_black_box, all_nodes(outputs))) else -np.inf
    size = sum(len(space.blocks[rv.name].coordinates) for rv in variables)
    # NumPy would take every step of a Scan in Python, for each draw in turn.
    has_scan = any(kind(node) == "Scan" for node in all_nodes(outputs, model.observed_RVs))
    in_batches = None if has_scan else _ancestral_sampler(space, variables, outputs, rng)

    @cache
    def compiled() -> Any:
        with COMPILING:
            graph = replace_rng_nodes(substitute(outputs, data))
            seed = int(rng.integers(2**30))
            return compile_random([], graph, random_seed=seed, mode=repeatable())

    def draw(count: int) -> tuple[Array, Array]:
        # NumPy refuses a whole batch for one invalid parameter, so then each draw is made alone.
        if in_batches:
            with suppress(ValueError):
                return _weighed(*in_batches(count))
        log_weights, points, failed = np.empty(count), np.zeros((count, size)), []
        for row in range(count):
            try:
                log_weights[row], points[row] = compiled()()
            except ValueError:
                failed.append(row)
        log_weights, points = _weighed(log_weights, points)
        log_weights[failed] = refused
        return log_weights, points

    return draw, min(_MOST_VALUES // size, _MOST_VALUES if in_batches else _MOST_SINGLE_DRAWS)


def _weighed(log_weights: Array, points: Array) -> tuple[Array, Array]:
    undefined = np.isnan(log_weights) | np.isnan(points).any(axis=1)
    return np.where(undefined, -np.inf, log_weights), points


def _ancestral_sampler(
    space: Space, variables: Sequence[Variable], outputs: list[Variable], rng: np.random.Generator
) -> Callable[[int], list[Array]] | None:
    """Draw each variable in turn for a whole batch, with nothing compiled."""
    stops = [*variables, *space.model.observed_RVs]
    if not all(map(_is_resizable, variables)):
        return None
    parameters = {rv: list(rv.owner.op.dist_params(rv.owner)) for rv in variables}
    if any(is_random(node) for own in parameters.values() for node in nodes(own, stops)):
        return None
    sources = {rv: reached(own, stops) for rv, own in parameters.items()}
    functions = {rv: interpret(sources[rv], parameters[rv], batched=True) for rv in variables}
    finish = interpret(stops, outputs, batched=True, stable=True)

    def sample(count: int) -> list[Array]:
        drawn = {rv: space.observations[rv.name][None] for rv in space.model.observed_RVs}
        for rv in variables:
            op, shape = rv.owner.op, space.blocks[rv.name].user_shape
            size = (count, *shape[: len(shape) - op.ndim_supp])
            arrays = functions[rv](*(drawn[source] for source in sources[rv]))
            padded = [
                np.expand_dims(array, tuple(range(1, len(size) + core - array.ndim + 1)))
                for array, core in zip(arrays, op.ndims_params, strict=True)
            ]
            if isinstance(op, RandomVariable):
                drawn[rv] = np.asarray(op.rng_fn(rng, *padded, size), rv.dtype)
            else:
                resized = op.rebuild_rv(*map(pt.as_tensor, padded), size=size)
                drawn[rv] = pm.draw(resized, random_seed=rng, mode="FAST_COMPILE")
        log_weights, points = finish(*(drawn[stop] for stop in stops))
        return [np.broadcast_to(log_weights, count), points]

    return sample


def _is_resizable(rv: Variable) -> bool:
    op = rv.owner.op
    sized = "[size]" in (getattr(op, "extended_signature", None) or "") and hasattr(op, "rv_op")
    return isinstance(op, RandomVariable) or (sized and op.ndim_supp == 0)
