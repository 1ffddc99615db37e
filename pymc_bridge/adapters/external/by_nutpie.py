"""Run nutpie in a metric's coordinates, on the density that is already compiled.

That spares a second compile. But nutpie then calls back into Python, so each chain needs a process
of its own to use a core, as it does with PyMC's sampler.
"""

import multiprocessing
import signal
import threading
import time
from concurrent import futures
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
from pymc.sampling.parallel import _initialize_multiprocessing_context
from threadpoolctl import threadpool_limits

from pymc_bridge.adapters.external.chains import STATISTICS, Chain, Request
from pymc_bridge.adapters.progress import progress_bar
from pymc_bridge.adapters.space import Space
from pymc_bridge.adapters.steps import WhitenedDensity
from pymc_bridge.core.density import Array
from pymc_bridge.core.metric import Metric

_POLL_SECONDS = 0.1
_STEP_OVERHEAD_SECONDS = 5e-6
# Runs shorter than this are over before workers pay. All but forked ones import PyMC afresh.
_WORTH_FORKING_SECONDS, _WORTH_SPAWNING_SECONDS = 0.15, 8.0
_worker = threading.local()


@dataclass(frozen=True)
class _Job:
    density: WhitenedDensity
    request: Request

    def __reduce__(self) -> tuple[Any, ...]:
        """Plain pickle cannot send an operation that was defined in a notebook."""
        return _rebuilt, (cloudpickle.dumps((self.density, self.request)),)


def _rebuilt(payload: bytes) -> _Job:
    return _Job(*cloudpickle.loads(payload))


def run_nutpie(space: Space, metric: Metric, request: Request) -> list[Chain]:
    """At Ctrl-C, return the chains as far as they have come."""
    import nutpie  # noqa: F401  Once here, and not once in each forked worker.

    job, chains = _Job(WhitenedDensity(space.function, metric), request), len(request.starts)
    counts, stop = multiprocessing.RawArray("q", chains), multiprocessing.RawValue("b", False)
    running: list[futures.Future[Chain | None]] = []
    total = chains * (request.tune + request.draws)
    with (
        threadpool_limits(1),
        _executor(job, counts, stop) as executor,
        progress_bar("Sampling", "draws", request.progressbar, total) as show,
    ):
        try:
            running.extend(executor.submit(_run_chain, chain) for chain in range(chains))
            while futures.wait(running, _POLL_SECONDS).not_done:
                if any(future.done() and future.exception() for future in running):
                    break
                show(sum(counts))
        except KeyboardInterrupt:
            pass
        finally:
            stop.value = True
        begun = [chain for future in running if (chain := future.result())]
    if not any(len(chain.points) > chain.tune for chain in begun):
        raise KeyboardInterrupt
    return begun


def _executor(job: _Job, counts: Any, stop: Any) -> futures.Executor:
    """Each chain has its own seed, so the draws are the same wherever they are made."""
    request, context = job.request, _initialize_multiprocessing_context(None)
    forks, workers = context.get_start_method() == "fork", min(request.cores, len(request.starts))
    worth = _WORTH_FORKING_SECONDS if forks else _WORTH_SPAWNING_SECONDS
    if workers == 1 or multiprocessing.current_process().daemon or _seconds(job) < worth:
        return futures.ThreadPoolExecutor(1, initializer=_receive, initargs=(job, counts, stop))
    return futures.ProcessPoolExecutor(workers, context, _begin_process, (job, counts, stop))


def _seconds(job: _Job) -> float:
    """Estimate the whole run on one core, if the metric fits well."""
    request, starts = job.request, job.request.starts
    job.density(starts[0])
    began = time.perf_counter()
    for start in starts:
        job.density(start)
    one_step_each = time.perf_counter() - began + len(starts) * _STEP_OVERHEAD_SECONDS
    return one_step_each * (request.tune + request.draws) * 3 * starts.shape[1] ** 0.25


def _receive(job: _Job, counts: Any, stop: Any) -> None:
    _worker.job, _worker.counts, _worker.stop = job, counts, stop


def _begin_process(*received: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears it too, and says when to stop.
    threadpool_limits(1)
    _receive(*received)


def _run_chain(chain: int) -> Chain | None:
    import nutpie
    import pyarrow
    from nutpie.compiled_pyfunc import from_pyfunc

    density, request, counts = _worker.job.density, _worker.job.request, _worker.counts
    if _worker.stop.value:
        return None
    start, size = request.starts[chain], request.starts.shape[1]

    def expand(white: Array) -> dict[str, Array]:
        counts[chain] += 1
        point, log_det, _ = density.metric.locate(white)
        return {"located": np.append(point, log_det)}

    def near_start(seed: int) -> Array:
        # nutpie scales itself by the first gradient, so it rejects a start exactly at the mode.
        return start + np.random.default_rng(seed).uniform(-0.1, 0.1, size)

    nuts = {"maxdepth" if k == "max_treedepth" else k: v for k, v in request.nuts.items()}
    nuts.setdefault("target_accept", density.metric.target_accept)
    outputs = [np.dtype(float)], [(size + 1,)], ["located"]
    sampler = nutpie.sample(
        from_pyfunc(
            size, lambda: density, lambda *_: expand, *outputs, make_initial_point_fn=near_start
        ),
        draws=request.draws,
        tune=request.tune,
        chains=1,
        seed=int(request.seeds[chain]),
        progress_bar=False,
        blocking=False,
        return_raw_trace=True,
        **nuts,
    )
    draws, stats = (pyarrow.record_batch(part[0]) for part in _finish(sampler).get_arrow_trace())
    located = draws["located"].flatten().to_numpy().reshape(-1, size + 1)
    statistics = {
        ours: stats[theirs].to_numpy(zero_copy_only=False) for ours, theirs in STATISTICS.items()
    }
    statistics["lp"] = stats["logp"].to_numpy() - located[:, -1]
    return Chain(located[:, :-1], statistics, request.tune)


def _finish(sampler: Any) -> Any:
    while not _worker.stop.value:
        try:
            return sampler.wait(timeout=_POLL_SECONDS)
        except TimeoutError:
            continue
    return sampler.abort()
