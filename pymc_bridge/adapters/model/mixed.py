"""The space that the evidence integrates over, for a model with discrete free variables.

Those that nothing depends on sum to one, and others are summed out where that is exact. The rest
are made continuous by a little normalised noise, so that each of their states is a mode.
"""

from concurrent.futures import Executor
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors, toposort

from pymc_bridge.adapters.graphs import COMPILING, interpret, kind, reached, substitute
from pymc_bridge.adapters.linking import repeatable
from pymc_bridge.adapters.model.compiled import RowFunction
from pymc_bridge.adapters.model.space import Model, Space
from pymc_bridge.adapters.model.summing import (
    MOST_TERMS_OF_A_VECTOR,
    Sum,
    Terms,
    find_sum,
    joint_terms,
)
from pymc_bridge.core.density import LOG_2PI, Array, Failure, LogDensity, chunks, evenly
from pymc_bridge.core.search.survey import MAX_MIXED
from pymc_bridge.core.search.terrain import COUNT_WIDTH
from pymc_bridge.errors import BridgeError, logger

MAX_COUNTS = 128  # discrete values that interact
_LOST = 1e-5  # the share of a sum that may lie beyond its last value


def evidence_space(model: Model) -> Space:
    return MixedSpace(model) if model.discrete_value_vars else Space(model)


class MixedSpace(Space):
    """Its density is the sum of `terms`, which are the model's own by default."""

    def __init__(self, model: Model, terms: Terms | None = None) -> None:
        held, terms = Space(model), terms or joint_terms(model)
        self.sums: list[Sum] = []
        waiting: list[Variable] = []
        for rv in reversed(held.discrete):
            others = [term for factor, term in terms.items() if factor is not rv]
            if reached(others, [model.rvs_to_values[rv]]):
                waiting.insert(0, rv)
            else:
                del terms[rv]
        # A value on the sampler's scale means nothing without the bounds of its transform.
        counted, bounded = [], model.replace_rvs_by_values(held.continuous)
        for rv in sorted(waiting, key=lambda rv: -held.initial_point[rv.name].size):
            value, taken = model.rvs_to_values[rv], [terms[f] for s in self.sums for f in s.factors]
            if not reached([*taken, *bounded], [value]) and (found := find_sum(held, terms, rv)):
                self.sums.append(found)
            else:
                counted.append(rv)
        super().__init__(model, [rv for rv in waiting if rv in counted])
        if counted and (len(self.counts) > MAX_COUNTS or self.size > MAX_MIXED):
            names = [rv.name for rv in counted]
            raise BridgeError(
                f"The {len(self.counts):,} discrete values of {names} interact, so they cannot be "
                f"summed out, and with them the model has {self.size:,} parameters. The limits are "
                f"{MAX_COUNTS} and {MAX_MIXED}. Sum over them in the likelihood, as "
                "`pymc_extras.marginalize` does for a Markov chain, or use a continuous prior."
            )
        if self.discrete:
            logger.info(f"Summing over {', '.join(rv.name for rv in self.discrete)} exactly.")
        self._rows = self._compile(terms)

    def _compile(self, terms: Terms) -> RowFunction:
        taken = [factor for one in self.sums for factor in one.factors]
        parts = [term.sum() for factor, term in terms.items() if factor not in taken]
        total = pt.add(pt.constant(0.0), *parts, *(one.term(terms) for one in self.sums))
        flat, count = pt.vector(shape=(self.size,)), len(self.counts)
        values = self.values_in(flat)
        for rv in self.counted:
            value = self.model.rvs_to_values[rv]
            values[value] = values[value].clip(-(2**53), 2**53).round().astype(rv.dtype)
        noise = (flat[:count] - flat[:count].round()) / COUNT_WIDTH
        (total,) = substitute([total], values)
        total += -(noise**2).sum() / 2 - count * (np.log(COUNT_WIDTH) + LOG_2PI / 2)
        with COMPILING, self.model:
            try:
                stable = pm.pytensorf.rewrite_pregrad(total)
                gradient = pt.grad(stable, flat, disconnected_inputs="ignore")
                has_states = self.model.discrete_value_vars
                outputs = [
                    stable,
                    _with_absorbing_zeros(gradient, stable) if has_states else gradient,
                ]
            except NotImplementedError, NullTypeGradError:
                logger.info("The model has no gradient, so only its density is used.")
                outputs = [total]
            function = pm.compile([flat], outputs, mode=repeatable(), on_unused_input="ignore")
        return RowFunction(function, self.size * (len(outputs) - 1))

    def density(self, executor: Executor | None = None) -> LogDensity:
        terms = sum(len(interpret([], [one.values])()[0]) * len(one.owners) for one in self.sums)
        self._rows.work = max(self._rows.work, terms)
        return self._density_of(self._rows, executor)

    def constant_density(self, potentials: Any) -> LogDensity:
        return LogDensity(lambda x, _: (np.full(len(x), self._rows(x[0])[0]), x), 0, False)

    def widen(self, points: Array) -> bool:
        points, has_grown = points[evenly(len(points), 200)], False
        for one in (one for one in self.sums if one.is_open):
            while True:
                values, before = one.values.get_value(), self._heights(points)
                one.values.set_value(values[0] + np.arange(2 * len(values)))
                after = self._heights(points)
                if np.isfinite(after).any() and np.nanmean(-np.expm1(before - after)) < _LOST:
                    one.values.set_value(values)
                    break
                if 2 * len(values) * len(one.owners) > MOST_TERMS_OF_A_VECTOR:
                    raise BridgeError(
                        f"{one.value.name!r} takes too many values to sum over: more than "
                        f"{len(values):,}. Bound its prior, or make it continuous."
                    )
                has_grown = True
        return has_grown

    def _heights(self, points: Array) -> Array:
        return self._rows.rows(points, False, Failure())[0]


def _with_absorbing_zeros(gradient: Variable, density: Variable) -> Variable:
    """An impossible state has no weight and an infinite slope, whose product must not be NaN."""
    forward, rebuilt = set(ancestors([density])), dict[Variable, Variable]()
    for node in toposort([gradient], forward):
        inputs = [rebuilt.get(given, given) for given in node.inputs]
        outputs = node.clone_with_new_inputs(inputs, strict=False).outputs
        if hasattr(node.op, "scalar_op") and node.inputs[1:] and kind(node) in ("Mul", "TrueDiv"):
            factors = inputs[: 1 if kind(node) == "TrueDiv" else None]
            if zeros := [pt.eq(factor, 0) for factor in factors if factor.owner]:
                outputs = [pt.switch(reduce(or_, zeros), 0, outputs[0])]
        rebuilt.update(zip(node.outputs, outputs, strict=True))
    return rebuilt.get(gradient, gradient)


class JointSpace(Space):
    """Every free variable, with a density that is not compiled. The prior is audited in it."""

    def __init__(self, model: Model) -> None:
        super().__init__(model, [model.values_to_rvs[v] for v in model.discrete_value_vars])

    def lifted(self, space: Space, points: Array) -> Array:
        rows = np.tile(self.start, (len(points), 1))
        for name, block in space.blocks.items():
            rows[:, self.blocks[name].span] = points[:, block.span]
        return rows

    def density(self, executor: Executor | None = None) -> LogDensity:
        total = pt.add(*(term.sum() for term in joint_terms(self.model).values()))
        function = interpret(self.value_variables, [total], batched=True, stable=True)

        def batch(points: Array, _: bool) -> tuple[Array, Array]:
            parts = (self.unravel(points[part]).values() for part in chunks(len(points), self.size))
            return np.concatenate([function(*values)[0] for values in parts]), points[:, :0]

        return LogDensity(batch, self.size, has_gradient=False)
