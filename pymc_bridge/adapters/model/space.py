"""A model's sampling space: its layout, its transforms and its compiled density."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError
from pytensor.graph import Variable

from pymc_bridge.adapters import private
from pymc_bridge.adapters.bambi import models as bambi_models
from pymc_bridge.adapters.graphs import COMPILING, Evaluator, interpret, interpreting
from pymc_bridge.adapters.linking import repeatable
from pymc_bridge.adapters.model.compiled import RowFunction
from pymc_bridge.adapters.model.workers import through_executor
from pymc_bridge.core.density import Array, Failure, LogDensity
from pymc_bridge.errors import BridgeError, logger

type Model = pm.Model

MAX_PARAMETERS = 200_000  # 400 draws of these take 640 MB.


@dataclass(frozen=True)
class Block:
    """One free variable. `shape` is the sampler's, and `user_shape` the user's."""

    name: str
    value_name: str
    shape: tuple[int, ...]
    user_shape: tuple[int, ...]
    span: slice

    @property
    def coordinates(self) -> Array:
        return np.arange(self.span.start, self.span.stop)


class _Compiled(threading.local):
    """What is slow to build, and holds for as long as the model's graph and shapes do.

    A PyTensor function keeps its intermediate values in itself, so each thread builds its own.
    """

    backward: Evaluator | None = None
    forward: Evaluator | None = None

    def __init__(self, key: tuple[Any, ...]) -> None:
        self.key = key
        self.densities: dict[str | None, tuple[Any, RowFunction]] = {}


_COMPILED: WeakKeyDictionary[Model, dict[Any, _Compiled]] = WeakKeyDictionary()


def resolve_model(model: Any) -> Model:
    if model is None:
        model = pm.Model.get_context(error_if_none=False)
        if model is None:
            raise BridgeError(
                "No model is in context. Pass `model=`, or call this in `with model:`."
            )
    if bambi_models.is_bambi(model):
        return model.backend.model
    if not hasattr(model, "free_RVs"):
        raise BridgeError(f"`model` must be a PyMC or Bambi model, not a {type(model).__name__}.")
    return model


class Space:
    """The flat unconstrained vector that PyMC's NUTS samples, with the maps to and from it.

    The `counted` discrete variables come first in it. Any others stay at their initial values.
    """

    def __init__(self, model: Model, counted: Sequence[Variable] = ()) -> None:
        self.model, self.counted = model, list(counted)
        discrete = [model.values_to_rvs[value] for value in model.discrete_value_vars]
        self.discrete = [rv for rv in discrete if rv not in self.counted]
        self.continuous = [rv for rv in model.free_RVs if rv not in discrete]
        self.variables = self.counted + self.continuous
        with interpreting():
            point = model.initial_point(random_seed=0) if model.free_RVs else {}
        # PyMC can start a truncated variable on its bound, which is infinitely far for a sampler.
        self.unstarted = [name for name, value in point.items() if not np.isfinite(value).all()]
        self.initial_point = point | {
            name: np.asarray(np.nan_to_num(point[name], posinf=0, neginf=0))
            for name in self.unstarted
        }
        values = [model.rvs_to_values[rv] for rv in self.variables]
        shapes = [self.initial_point[value.name].shape for value in values]
        bounds = np.cumsum([0, *(int(np.prod(shape)) for shape in shapes)]).tolist()
        self.size = bounds[-1]
        if self.size > MAX_PARAMETERS:
            raise BridgeError(
                f"The model has {self.size:,} parameters, and the limit is {MAX_PARAMETERS:,}."
            )

        graph = (*model.basic_RVs, *model.potentials, *model.value_vars)
        key = (*graph, *shapes, model.check_bounds, pytensor.config.floatX)
        kept, variant = _COMPILED.setdefault(model, {}), (type(self), *self.counted)
        if variant not in kept or kept[variant].key != key:
            kept[variant] = _Compiled(key)
        self._compiled = kept[variant]

        first = values and self._backward([self.initial_point[v.name][None] for v in values])
        self.blocks = {
            rv.name: Block(rv.name, value.name, shape, user.shape[1:], slice(start, stop))
            for rv, value, shape, user, start, stop in zip(
                self.variables, values, shapes, first, bounds, bounds[1:], strict=False
            )
        }
        self.start = self.ravel(self.initial_point)

    @property
    def function(self) -> Any:
        """The density in the form that `pm.NUTS` takes."""
        return self._density(None)[0]

    def row_function(self, mode: str | None = None) -> RowFunction:
        return self._density(mode)[1]

    def _density(self, mode: str | None) -> tuple[Any, RowFunction]:
        if mode not in self._compiled.densities:
            options = {
                "ravel_inputs": True,
                "initial_point": self.initial_point,
                "mode": repeatable(mode),
            }
            with COMPILING, self.model:
                try:
                    function, width = self.model.logp_dlogp_function(**options), self.size
                except NotImplementedError, NullTypeGradError:
                    logger.info("The model has no gradient, so only its density is used.")
                    function, width = (
                        self.model.logp_dlogp_function(compute_grads=False, **options),
                        0,
                    )
            self._compiled.densities[mode] = (
                function,
                RowFunction(private.pytensor_function(function), width),
            )
        return self._compiled.densities[mode]

    def density(self, executor: Executor | None = None) -> LogDensity:
        """Return the log density, Jacobian included, with a call count of its own."""
        self.function.set_extra_values(self.initial_point)
        return self._density_of(self.row_function(), executor)

    def _density_of(self, function: RowFunction, executor: Executor | None) -> LogDensity:
        failure = Failure()
        batch, epsilon = partial(function.rows, failure=failure), np.finfo(function.dtype).eps
        local = LogDensity(
            batch, self.size, function.width > 0, float(epsilon), function.work, failure
        )
        return local if executor is None else through_executor(executor, function, local)

    def constant_density(self, potentials: Mapping[str, str]) -> LogDensity:
        """Return the likelihood of a model with no free variable."""
        model = self.model
        terms = [
            *model.observed_RVs,
            *(p for p in model.potentials if potentials[p.name] != "prior"),
        ]
        if not terms:
            raise BridgeError("The model is empty: it has no free variable and no data.")
        with COMPILING:
            value = model.compile_logp(terms)({})
        return LogDensity(lambda x, _: (np.full(len(x), value), x), 0, has_gradient=False)

    def widen(self, points: Array) -> bool:
        """Take in more values of whatever is summed out, if these points need them."""
        return False

    def require_parameters(self) -> Space:
        if not self.size:
            raise BridgeError("The model has no continuous free variables.")
        return self

    def ravel(self, point: Mapping[str, Array]) -> Array:
        """Flatten one of PyMC's points, which are keyed by value variable."""
        return np.hstack([[], *(np.ravel(point[b.value_name]) for b in self.blocks.values())])

    def unravel(self, points: Array) -> dict[str, Array]:
        """Split vectors by variable name, staying on the sampler's scale."""
        values = {
            name: points[..., block.span].reshape((*points.shape[:-1], *block.shape))
            for name, block in self.blocks.items()
        }
        return values | {rv.name: values[rv.name].round().astype(rv.dtype) for rv in self.counted}

    @property
    def value_variables(self) -> list[Variable]:
        return [self.model.rvs_to_values[rv] for rv in (*self.variables, *self.discrete)]

    def values_at(self, point: Array) -> list[Array]:
        """Return a value for each of `value_variables`."""
        return [*self.unravel(point).values(), *(row[0] for row in self._discrete_values())]

    def values_in(self, flat: Variable) -> dict[Variable, Variable]:
        """Express each value variable as its part of one symbolic vector."""
        return {
            self.model.rvs_to_values[rv]: pt.specify_shape(flat[b.span].reshape(b.shape), b.shape)
            for rv, b in zip(self.variables, self.blocks.values(), strict=True)
        }

    def constrain(self, points: Array) -> dict[str, Array]:
        """Map rows of the sampling space to values on the user's scale."""
        values = self._backward(list(self.unravel(points).values()))
        return dict(zip(self.blocks, values, strict=True))

    def unconstrain(self, values: Mapping[str, Array]) -> Array:
        """Invert `constrain`. Values outside a transform's range come back not finite."""
        if self._compiled.forward is None:
            transforms = self.model.rvs_to_transforms
            outputs = [
                rv if transforms[rv] is None else transforms[rv].forward(rv, *rv.owner.inputs)
                for rv in self.variables
            ]
            inputs = [*self.variables, *self.discrete, *self.model.observed_RVs]
            self._compiled.forward = interpret(inputs, outputs, batched=True)
        arrays = [values[name] for name in self.blocks]
        data = [array[None] for array in self.observations.values()]
        with np.errstate(all="ignore"):
            flat = self._compiled.forward(*arrays, *self._discrete_values(), *data)
        return np.hstack([array.reshape(len(array), -1) for array in flat], dtype=float)

    def evaluator(
        self, outputs: Sequence[Variable], stable: bool = False
    ) -> Callable[[Array], list[Array]]:
        """Turn expressions in the model's value variables into a function of one point."""
        function = interpret(self.value_variables, outputs, stable=stable)
        return np.errstate(all="ignore")(lambda point: function(*self.values_at(point)))

    def evaluate(self, outputs: Sequence[Variable], points: Array) -> Iterator[list[Array]]:
        return map(self.evaluator(outputs), points)

    @cached_property
    def observations(self) -> dict[str, Array]:
        observed = self.model.observed_RVs
        values = interpret([], [self.model.rvs_to_values[rv] for rv in observed])()
        return {rv.name: np.asarray(value) for rv, value in zip(observed, values, strict=True)}

    @property
    def counts(self) -> Array:
        """The coordinates that hold whole numbers."""
        return np.arange(sum(len(self.blocks[rv.name].coordinates) for rv in self.counted))

    @property
    def angles(self) -> Array:
        """The coordinates along which the density repeats every full turn."""
        circular = [
            self.blocks[rv.name].coordinates
            for rv in self.variables
            if getattr(self.model.rvs_to_transforms[rv], "name", None) == "circular"
        ]
        return np.concatenate([np.empty(0, int), *circular])

    def label(self, coordinate: int) -> str:
        """Name one coordinate for a message, as in `beta[2]`."""
        block = next(b for b in self.blocks.values() if coordinate < b.span.stop)
        if not block.shape or block.shape != block.user_shape:
            return block.name
        index = np.unravel_index(coordinate - block.span.start, block.shape)
        return f"{block.name}[{', '.join(map(str, index))}]"

    def _backward(self, values: list[Array]) -> list[Array]:
        if self._compiled.backward is None:
            outputs = self.model.replace_rvs_by_values(self.variables)
            self._compiled.backward = interpret(self.value_variables, outputs, batched=True)
        with np.errstate(all="ignore"):
            return self._compiled.backward(*values, *self._discrete_values())

    def _discrete_values(self) -> list[Array]:
        return [self.initial_point[rv.name][None] for rv in self.discrete]
