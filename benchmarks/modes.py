"""Models with several modes or discrete variables: three routes of ours, and two peers."""

import time
from functools import cache, partial

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
from further_modal import CASES as FURTHER
from modal_cases import CASES as TWELVE
from pymc.model.transform.conditioning import remove_value_transforms
from pytensor.graph import graph_replace
from runs import Skipped, capped, require, rms
from scipy import special

import pymc_bridge as pmb

CASES = TWELVE | FURTHER
NAMES = list(CASES)
SEEDS, FURTHER_SEEDS = 5, 1  # Each sets the data and the estimator alike.
PEER_SEEDS = {"smc": 3, "nautilus": 1}
ROUTES = ("pm.sample", "pmb.sample", "no trace")
PEER_SECONDS = 100


def jobs(names, done):
    for name in names:
        for seed in range(SEEDS if name in TWELVE else FURTHER_SEEDS):
            for route in ROUTES:
                yield (
                    {"case": name, "seed": seed, "estimator": route},
                    partial(ours, name, seed, route),
                )
    for peer in (smc, nautilus):
        for name in (name for name in names if name in TWELVE):
            for seed in range(PEER_SEEDS[peer.__name__]):
                key = {"case": name, "seed": seed, "estimator": peer.__name__}
                yield key, partial(of_peer, peer, name, seed)


@cache
def truth(name, seed):
    return float(CASES[name](seed)[1]())


def ours(name, seed, route):
    """The model is built anew for the evidence, so that its time includes loading the density."""
    idata, options = None, {"random_seed": seed, "progressbar": False}
    if route != "no trace":
        sampler = pm.sample if route == "pm.sample" else pmb.sample
        model = CASES[name](seed)[0]
        idata = sampler(model=model, chains=4, cores=2, compute_convergence_checks=False, **options)
    model, began = CASES[name](seed)[0], time.process_time()
    result = pmb.marginal_likelihood(idata, model, **options)
    seconds, modes = time.process_time() - began, result.modes
    return {
        "error": result.log_ml - truth(name, seed),
        "mcse": result.mcse,
        "reliable": result.reliable,
        "seconds": seconds,
        "misweight": float((modes["mass"] - modes["draws"]).abs().max()),
    }


def of_peer(peer, name, seed):
    model = CASES[name](seed)[0]
    if model.discrete_value_vars and peer is nautilus:
        raise Skipped("it takes no discrete variables")
    with capped(PEER_SECONDS):
        log_ml, seconds = peer(model, seed)
    return {"error": log_ml - truth(name, seed), "seconds": seconds}


def nautilus(model, seed):
    """Its time leaves out compiling."""
    require("nautilus")
    from nautilus import Sampler

    model, cube, values, used = remove_value_transforms(model), pt.vector("cube"), {}, 0
    for variable in model.free_RVs:
        shape = tuple(variable.shape.eval())
        size = int(np.prod(shape))
        try:
            quantile = pm.icdf(variable, cube[used : used + size].reshape(shape))
        except NotImplementedError:
            raise Skipped("it needs each prior's quantile function") from None
        values[model.rvs_to_values[variable]] = pt.specify_shape(quantile, shape)
        used += size
    likelihood = pytensor.function([cube], graph_replace(model.datalogp, values))
    likelihood(np.full(used, 0.4))
    began = time.process_time()
    sampler = Sampler(lambda u: u, lambda u: float(likelihood(u)), n_dim=used, seed=seed)
    sampler.run(discard_exploration=True)
    return float(sampler.log_z), time.process_time() - began


def smc(model, seed):
    began = time.process_time()
    idata = pm.sample_smc(model=model, chains=4, cores=1, random_seed=seed, progressbar=False)
    stages = np.asarray(idata["sample_stats"]["log_marginal_likelihood"]).ravel()
    last = [float(x) for stage in stages for x in np.ravel(stage) if np.isfinite(float(x))]
    return float(special.logsumexp(last) - np.log(len(last))), time.process_time() - began


def tables(runs):
    mine = runs[runs["estimator"].isin(ROUTES)]
    mine = mine.assign(reliable=mine["reliable"].astype(bool))
    groups = {"the twelve": mine["case"].isin(TWELVE), "the twenty": mine["case"].isin(FURTHER)}
    totals = [
        {
            "models": title,
            "runs": len(part),
            "reliable and within 0.02": (part["reliable"] & (part["error"].abs() < 0.02)).sum(),
            "reliable and past 5 mcse + 0.01": (
                part["error"].abs() > 5 * part["mcse"] + 0.01
            ).sum(),
            "within 2 mcse": f"{(part['error'].abs() < 2 * part['mcse'] + 1e-4).mean():.0%}",
            "largest error": part["error"].abs().max(),
            "largest misweight after pmb.sample": part.query("estimator == 'pmb.sample'")[
                "misweight"
            ].max(),
        }
        for title, rows in groups.items()
        if len(part := mine[rows])
    ]
    by = runs[runs["case"].isin(TWELVE)].groupby(["case", "estimator"], sort=False)
    errors, seconds = by["error"].agg(rms).unstack(), by["seconds"].median().unstack()
    table = errors.reindex(columns=[*ROUTES, "smc", "nautilus"])
    # Few seeds can make our error tiny by luck, so it counts as no less than our mcse.
    charged = np.fmax(errors, by["mcse"].mean().unstack())
    costs = (charged**2 * seconds).reindex(columns=table.columns)
    for name in ("no trace", "smc", "nautilus"):
        table[f"{name} s"] = seconds.get(name, np.nan)
    table["efficiency"] = costs[["smc", "nautilus"]].min(axis=1) / costs["no trace"]
    table = table.reindex([name for name in TWELVE if name in table.index])
    return {"modes": pd.DataFrame(totals), "modes by case": table.reset_index()}
