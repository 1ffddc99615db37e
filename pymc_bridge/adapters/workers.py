"""Evaluate a compiled density through a `concurrent.futures.Executor`."""

import threading
import uuid
from concurrent.futures import Executor
from typing import Any

import cloudpickle
import numpy as np

from pymc_bridge.core.density import Array, BatchFunction, evaluate_rows
from pymc_bridge.errors import BridgeError

_MOST_TASKS, _FEWEST_ROWS = 24, 8
# A compiled function is not safe to share between threads, so each has its own.
_worker = threading.local()


def through_executor(executor: Executor, compiled: Any, local: BatchFunction) -> BatchFunction:
    """Split each batch into tasks. The values are the same as `local`'s, bit for bit."""
    token, payload = uuid.uuid4().hex, cloudpickle.dumps(compiled)

    def batch(points: Array, gradient: bool) -> tuple[Array, Array]:
        if len(points) < 2 * _FEWEST_ROWS:
            return local(points, gradient)
        parts = np.array_split(points, min(_MOST_TASKS, len(points) // _FEWEST_ROWS))
        futures = []
        try:
            for part in parts:
                futures.append(executor.submit(_evaluate, token, payload, part, gradient))
            values, gradients = zip(*(future.result() for future in futures), strict=True)
        except Exception as error:
            raise BridgeError(
                f"A worker failed ({error!r}), and part of the draws cannot give an estimate. "
                "Restart the executor, or leave it out."
            ) from error
        finally:
            for future in futures:
                future.cancel()
        return np.concatenate(values), np.concatenate(gradients)

    return batch


def _evaluate(token: str, payload: bytes, points: Array, gradient: bool) -> tuple[Array, Array]:
    if getattr(_worker, "token", None) != token:
        _worker.function, _worker.token = cloudpickle.loads(payload), token
        _worker.function.trust_input = True
    dtype = _worker.function.maker.inputs[0].variable.dtype
    return evaluate_rows(_worker.function, np.array(points, dtype), gradient)
