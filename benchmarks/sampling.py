"""Warm starts against cold PyMC and nutpie: gradients and seconds for each effective draw.

Every run builds its model afresh, so compilation counts, as it does for a user who has run the
model before and has PyTensor's cache. The fit and the tuning are charged.
"""

import json
import sys
import time

import numpy as np
import nutpie
import pandas as pd
import pymc as pm
from arviz_stats.base import array_stats
from runs import CASES, HARD, OWN, REFERENCE, arguments, build, table

import pymc_bridge as pmb
from pymc_bridge.adapters.draws import read_draws
from pymc_bridge.adapters.space import Space

OPTIONS = {
    "chains": 4,
    "cores": 2,
    "progressbar": False,
    "compute_convergence_checks": False,
    "discard_tuned_samples": False,
}


def cold(model, seed, cap):
    deadline = time.perf_counter() + cap

    def watch(**_):
        if time.perf_counter() > deadline:
            raise TimeoutError

    return pm.sample(
        model=model, nuts_sampler="pymc", random_seed=seed, callback=watch, **OPTIONS
    ), 0


def peer(adaptation):
    def run(model, seed, cap):
        compiled = nutpie.compile_pymc_model(model)
        sampler = nutpie.sample(
            compiled, chains=4, seed=seed, adaptation=adaptation, progress_bar=False, blocking=False
        )
        try:
            return sampler.wait(timeout=cap), 0
        except TimeoutError:
            sampler.cancel()
            raise

    return run


def warm(metric):
    def run(model, seed, cap):
        start = pmb.warm_start(model=model, metric=metric, random_seed=seed, progressbar=False)
        return pm.sample(**start.sample_kwargs(random_seed=seed, **OPTIONS)), start.n_gradients

    return run


def one_line(model, seed, cap):
    idata = pmb.sample(model=model, random_seed=seed, **OPTIONS)
    return idata, idata.posterior.attrs["warm_start_gradients"]


SAMPLERS = {
    "warm": warm("auto"),
    "pmb.sample": one_line,
    "warm diag": warm("diag"),
    "cold": cold,
    "nutpie": peer("diag"),
    "low_rank": peer("low_rank"),
}


def measure(name, seeds, cap):
    space, slow = Space(CASES[name]().model), set()
    space.density()  # fill the compile cache
    for seed in range(seeds):
        for sampler, run in SAMPLERS.items():
            if sampler in slow or (sampler == "warm diag" and "cold" in slow):
                continue
            model, start = CASES[name]().model, time.perf_counter()
            try:
                idata, fit = run(model, seed, cap)
            except TimeoutError:
                slow.add(sampler)
                continue
            seconds = time.perf_counter() - start
            points = np.moveaxis(read_draws(idata, space).points, 2, 0)
            steps = idata.sample_stats["n_steps"].sum() + idata.warmup_sample_stats["n_steps"].sum()
            bulk = float(np.nanmin(array_stats.ess(points, method="bulk")))
            tail = float(np.nanmin(array_stats.ess(points, method="tail", prob=(0.05, 0.95))))
            row = {
                "case": name,
                "sampler": sampler,
                "gradients": (fit + float(steps)) / bulk,
                "tail": (fit + float(steps)) / tail,
                "speed": bulk / seconds,
                "divergences": int(idata.sample_stats["diverging"].sum()),
            }
            print(json.dumps(row), file=sys.stderr, flush=True)
            yield row


def geometric(values):
    return float(np.exp(np.log(values).mean()))


def report(runs):
    def by_case(column, average=geometric):
        means = runs.pivot_table(column, "case", "sampler", average, sort=False)
        return means.reindex(columns=list(SAMPLERS))

    cost, tail, speed = by_case("gradients"), by_case("tail"), by_case("speed")
    for title, frame in {
        "Gradients for each effective draw": cost.assign(**{"warm, tail ESS": tail["warm"]}),
        "Effective draws a second": speed,
        "Divergences in a run": by_case("divergences", "mean").astype(float),
    }.items():
        print(title, end="\n\n")
        table(frame.reset_index().to_dict("records"))
    gains = {
        "Gradients: cold PyMC over warm": cost["cold"] / cost["warm"],
        "The same by tail ESS": tail["cold"] / tail["warm"],
        "Gradients: nutpie's default over warm": cost["nutpie"] / cost["warm"],
        "Gradients: nutpie's better setting over warm": cost[["nutpie", "low_rank"]].min(axis=1)
        / cost["warm"],
        "Gradients: cold PyMC over warm diag": cost["cold"] / cost["warm diag"],
        "Speed: warm over cold PyMC": speed["warm"] / speed["cold"],
        "Speed: pmb.sample over nutpie's default": speed["pmb.sample"] / speed["nutpie"],
    }
    table(
        [
            {
                "gain": title,
                "geometric mean": geometric(gain),
                "least": gain.min(),
                "on": gain.idxmin(),
            }
            for title, gain in gains.items()
            if gain.notna().any()
        ]
    )


if __name__ == "__main__":
    names = [*REFERENCE, *OWN, next(iter(HARD))]
    options = arguments(__doc__, names, seeds=10, cap=300)
    available = [name for name, _ in build(options.cases)]
    report(
        pd.DataFrame([r for name in available for r in measure(name, options.seeds, options.cap)])
    )
