"""Warm starts against cold PyMC and nutpie: gradients and seconds for each effective draw.

Every run builds its model afresh, so compilation counts, as it does for a user who has run the
model before and has PyTensor's cache. The fit and the tuning are charged.
"""

from functools import lru_cache, partial

import numpy as np
import pandas as pd
import pymc as pm
from arviz_stats.base import array_stats
from runs import CASES, HELD_OUT, OWN, REFERENCE, Skipped, capped, geometric, require, timed, truth

import pymc_bridge as pmb
from pymc_bridge.adapters.draws import read_draws
from pymc_bridge.adapters.space import Space

NAMES = [*REFERENCE, *OWN, *HELD_OUT, "centred_schools"]
SEEDS, FEW_SEEDS = 10, 3
# A cold run of these takes a minute or more on one core.
SLOW = {"diamonds", "radon", "binary_panel", "grouseticks"}
OPTIONS = {
    "chains": 4,
    "cores": 2,
    "progressbar": False,
    "compute_convergence_checks": False,
    "discard_tuned_samples": False,
}


def plain(model, sampler, **options):
    if sampler == "nutpie":
        require("nutpie")
    return pm.sample(model=model, nuts_sampler=sampler, **options), 0


def warm(model, metric, random_seed, **options):
    start = pmb.warm_start(model=model, metric=metric, random_seed=random_seed, progressbar=False)
    return pm.sample(**start.sample_kwargs(random_seed=random_seed, **options)), start.n_gradients


def one_line(model, **options):
    idata = pmb.sample(model=model, **options)
    return idata, idata.posterior.attrs["warm_start_gradients"]


SAMPLERS = {
    "warm": partial(warm, metric="auto"),
    "pmb.sample": one_line,
    "warm diag": partial(warm, metric="diag"),
    "cold": partial(plain, sampler="pymc"),
    "nutpie": partial(plain, sampler="nutpie"),
    "low_rank": partial(plain, sampler="nutpie", nuts={"adaptation": "low_rank"}),
}
TIMED = ["warm", "pmb.sample", "cold", "nutpie"]


def jobs(names, done):
    for name in names:
        for seed in range(FEW_SEEDS if name in SLOW else SEEDS):
            for sampler in SAMPLERS:
                earlier = [r for r in done if (r["case"], r["sampler"]) == (name, sampler)]
                # Only gradients are counted for the other two, and a few seeds settle those.
                enough = sampler not in TIMED and seed >= FEW_SEEDS
                if not (enough or any("skipped" in row for row in earlier)):
                    key = {"case": name, "sampler": sampler, "seed": seed}
                    yield key, partial(measure, name, sampler, seed)


@lru_cache(maxsize=len(SAMPLERS))
def fill_compile_cache(name, sampler):
    model = CASES[name]().model
    idata, _ = SAMPLERS[sampler](model, **OPTIONS, draws=5, tune=50, random_seed=0)


def measure(name, sampler, seed):
    if sampler in TIMED:
        fill_compile_cache(name, sampler)
    case = CASES[name]()
    with capped():
        (idata, fit), seconds = timed(SAMPLERS[sampler], case.model, random_seed=seed, **OPTIONS)
    steps = idata.sample_stats["n_steps"].sum() + idata.warmup_sample_stats["n_steps"].sum()
    row = {
        "seconds": seconds,
        "gradients": fit + float(steps),
        "divergences": int(idata.sample_stats["diverging"].sum()),
    }
    if sampler in ("pmb.sample", "nutpie") and seed < FEW_SEEDS and case.collapsed:
        result, row["evidence seconds"] = timed(
            pmb.marginal_likelihood, idata, case.model, random_seed=seed, progressbar=False
        )
        row |= {"error": result.log_ml - truth(name, case)[0], "reliable": result.reliable}
    points = np.moveaxis(read_draws(idata, Space(case.model)).points, 2, 0)
    pooled = points.reshape(len(points), -1)
    return row | {
        "bulk": float(np.nanmin(array_stats.ess(points, method="bulk"))),
        "tail": float(np.nanmin(array_stats.ess(points, method="tail", prob=(0.05, 0.95)))),
        "summary": [pooled.mean(1).tolist(), *np.quantile(pooled, [0.05, 0.95], 1).tolist()],
        "sd": pooled.std(1).tolist(),
    }
