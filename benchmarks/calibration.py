"""Does the verdict hold? Coverage of the truth among the runs that are called reliable."""

import numpy as np
import pandas as pd
from runs import HARD, OWN, REFERENCE, arguments, build, posteriors, table, truth

import pymc_bridge as pmb

LENGTHS = (100, 300, 1000)
SMALL_MODEL, SEEDS_OF_LARGE_MODELS = 10, 4


def measure(name, case, seeds):
    exact, exact_error = truth(name, case)
    size = sum(value.size for value in case.model.initial_point().values())
    if size > SMALL_MODEL and name not in HARD:
        seeds = min(seeds, SEEDS_OF_LARGE_MODELS)
    for seed, idata in enumerate(posteriors(name, case.model, seeds)):
        for length in LENGTHS:
            short = idata.isel(draw=slice(length))
            result = pmb.marginal_likelihood(
                short, case.model, random_seed=[seed, length], progressbar=False
            )
            signs = ("R-hat", "stuck", "divergent", "not converged")
            yield {
                "case": name,
                "draws": length,
                "converged": not any(sign in text for text in result.problems for sign in signs),
                "reliable": result.reliable,
                "error": abs(result.log_ml - exact),
                "mcse": np.hypot(result.mcse, exact_error),
            }


def summary(label, runs):
    trusted, converged = runs[runs.reliable], runs[runs.converged]
    return {
        "runs of": label,
        "runs": len(runs),
        "converged": len(converged),
        "reliable": len(trusted),
        "within 2 mcse": f"{(trusted.error <= 2 * trusted.mcse).mean():.1%}".replace("nan%", ""),
        "past 5 mcse + 0.01": int((trusted.error > 5 * trusted.mcse + 0.01).sum()),
        "worst error": float(trusted.error.max()),
    }


if __name__ == "__main__":
    options = arguments(__doc__, REFERENCE | OWN | HARD, seeds=20)
    cases = [(name, case) for name, case in build(options.cases) if case.collapsed]
    runs = pd.DataFrame([run for name, case in cases for run in measure(name, case, options.seeds)])
    table([summary(name, part) for name, part in runs.groupby("case", sort=False)])
    by_length = [summary(f"4 x {length}", part) for length, part in runs.groupby("draws")]
    table([*by_length, summary("all", runs)])
