"""What the benchmarks share: the cases, their true evidence, and posterior draws kept on disk."""

import argparse
import json
import logging
import os
import warnings
from pathlib import Path

import pymc as pm
import xarray as xr
from collapse import integrate
from own_cases import OWN
from reference_cases import REFERENCE

CASES = REFERENCE | OWN
TRUTH = Path(__file__).with_name("truth.json")
CACHE = Path(os.environ.get("PMB_CACHE", Path(__file__).with_name(".cache")))

logging.getLogger("pymc").setLevel(logging.ERROR)
warnings.simplefilter("ignore")


def arguments(description, cases, seeds):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", default=list(cases))
    parser.add_argument("--seeds", type=int, default=seeds)
    return parser.parse_args()


def build(names, cases=CASES):
    for name in names:
        try:
            yield name, cases[name]()
        except FileNotFoundError as missing:
            print(f"{name}: skipped, no {missing.filename} (set PMB_DATA)", flush=True)


def truth(name, case):
    """Integrate the collapsed density, once: the result is kept in truth.json."""
    known = json.loads(TRUTH.read_text())
    if name not in known:
        value, error = integrate(case.collapsed, case.start)
        known[name] = {"log_evidence": round(value, 5), "se": round(error, 5)}
        TRUTH.write_text(json.dumps(known, indent=2) + "\n")
    return known[name]["log_evidence"]


def posteriors(name, model, seeds):
    """Yield 4 x 1000 nutpie draws for each seed."""
    import nutpie

    CACHE.mkdir(exist_ok=True)
    compiled = None
    for seed in range(seeds):
        path = CACHE / f"{name}-{seed}.nc"
        if not path.exists():
            compiled = compiled or nutpie.compile_pymc_model(model)
            idata = nutpie.sample(
                compiled, chains=4, tune=1000, seed=seed, save_warmup=False, progress_bar=False
            )
            kept = {group: idata[group].to_dataset() for group in ("posterior", "sample_stats")}
            kept["sample_stats"] = kept["sample_stats"][["logp", "diverging"]]
            xr.DataTree.from_dict({k: v.drop_attrs() for k, v in kept.items()}).to_netcdf(path)
        with xr.open_datatree(path) as stored:
            yield stored.load()


def cold_sample(model, seed, **options):
    quiet = {"progressbar": False, "compute_convergence_checks": False}
    return pm.sample(model=model, chains=4, random_seed=seed, **quiet, **options)
