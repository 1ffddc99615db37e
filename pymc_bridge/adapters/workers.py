"""Evaluate a compiled density through a `concurrent.futures.Executor`."""

import threading
import time
import uuid
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import cloudpickle
import numpy as np

from pymc_bridge.core.density import Array, LogDensity, evaluate_rows
from pymc_bridge.errors import BridgeError

_MOST_TASKS, _FEWEST_ROWS = 24, 4
# A compiled function is not safe to share between threads, so each has its own.
_worker = threading.local()


def through_executor(executor: Executor, compiled: Any, local: LogDensity) -> LogDensity:
    """Split each batch into tasks. The values are the same as `local`'s, bit for bit."""
    token, payload, seconds_saved = uuid.uuid4().hex, cloudpickle.dumps(compiled), 0.0

    def batch(points: Array, gradient: bool) -> tuple[Array, Array]:
        nonlocal seconds_saved
        if len(points) < 2 * _FEWEST_ROWS:
            return local.batch(points, gradient)
        parts = np.array_split(points, min(_MOST_TASKS, len(points) // _FEWEST_ROWS))
        futures, began = [], time.perf_counter()
        try:
            for part in parts:
                futures.append(executor.submit(_evaluate, token, payload, part, gradient))
            values, gradients, seconds = zip(*(f.result() for f in futures), strict=True)
        except Exception as error:
            raise BridgeError(
                f"A worker failed ({error!r}), and part of the draws cannot give an estimate. "
                "Restart the executor, or leave it out."
            ) from error
        finally:
            for future in futures:
                future.cancel()
        seconds_saved += sum(seconds) - (time.perf_counter() - began)
        return np.concatenate(values), np.concatenate(gradients)

    return replace(local, batch=batch, clock=lambda: local.clock() + seconds_saved)


def _evaluate(
    token: str, payload: bytes, points: Array, gradient: bool
) -> tuple[Array, Array, float]:
    if getattr(_worker, "token", None) != token:
        _worker.function, _worker.token = cloudpickle.loads(payload), token
        _worker.function.trust_input = True
        _evaluate(token, payload, points[:1], gradient)  # The first call compiles.
    points = np.array(points, _worker.function.maker.inputs[0].variable.dtype)
    began = time.perf_counter()
    return *evaluate_rows(_worker.function, points, gradient), time.perf_counter() - began
