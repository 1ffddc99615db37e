"""What the empirical-Bayes fit costs, and how its standard deviations compare with NUTS's."""

import numpy as np
from runs import OWN, REFERENCE, arguments, build, posteriors, table

import pymc_bridge as pmb
from pymc_bridge.adapters.draws import read_draws
from pymc_bridge.adapters.space import Space

# No run of 4 x (1,000 + 1,000) draws in 100 dimensions takes under 15 steps a draw.
CHEAPEST_COLD_RUN = 8000 * 15


def measure(name, case, seeds):
    space, fit = Space(case.model), pmb.approximate(case.model, progressbar=False)
    runs = [read_draws(idata, space).points for idata in posteriors(name, case.model, seeds)]
    # The median over chains leaves out any that is stuck.
    deviations = np.median(np.concatenate(runs).std(axis=1), axis=0)
    ratios = np.sqrt(np.concatenate([v.ravel() for v in fit.variances.values()])) / deviations
    return {
        "case": name,
        "d": space.size,
        "gradients": fit.n_gradients,
        "share of a cold run, at most": f"{fit.n_gradients / CHEAPEST_COLD_RUN:.1%}",
        "sd within 1.5 times": f"{(np.abs(np.log(ratios)) < np.log(1.5)).mean():.1%}",
    }


if __name__ == "__main__":
    options = arguments(__doc__, REFERENCE | OWN, seeds=4)
    large = [(name, case) for name, case in build(options.cases) if Space(case.model).size >= 100]
    table([measure(name, case, options.seeds) for name, case in large])
