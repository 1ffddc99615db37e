"""The evidence of a black-box likelihood that burns 5 ms a call, alone and through executors."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph import Op
from runs import require, timed
from scipy import stats

import pymc_bridge as pmb

DATA = np.array([0.5, 1.5])


class Costly(Op):
    """The identity, with no gradient."""

    itypes = otypes = (pt.dvector,)

    def perform(self, node, inputs, outputs):
        end = time.thread_time() + 0.005
        while time.thread_time() < end:
            pass
        outputs[0][0] = inputs[0].copy()


@contextmanager
def dask():
    require("distributed")
    from distributed import Client, LocalCluster

    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **local) as cluster, Client(cluster) as client:
        yield client.get_executor()


EXECUTORS = {
    "none": nullcontext,
    "two spawned processes": lambda: ProcessPoolExecutor(2, multiprocessing.get_context("spawn")),
    "two Dask workers": dask,
}
NAMES = list(EXECUTORS)


def jobs(names, done):
    return (({"case": name}, partial(measure, name)) for name in names)


def measure(name):
    with pm.Model() as model:
        pm.Normal("y", Costly()(pm.Normal("x", shape=2)), observed=DATA)
    exact = np.random.default_rng(0).normal(DATA / 2, 0.5**0.5, (4, 1000, 2))
    idata = xr.DataTree.from_dict({"posterior": xr.Dataset({"x": (["chain", "draw", "i"], exact)})})
    with EXECUTORS[name]() as executor:
        result, seconds = timed(
            pmb.marginal_likelihood,
            idata,
            model,
            executor=executor,
            random_seed=0,
            progressbar=False,
        )
    error = result.log_ml - stats.norm.logpdf(DATA, 0, 2**0.5).sum()
    return {"evaluations": result.n_evaluations, "error": error, "seconds": seconds}


def tables(runs):
    gains = runs["seconds"].iloc[0] / runs["seconds"]
    return {"workers": runs.assign(**{"times faster": gains}).rename(columns={"case": "executor"})}
