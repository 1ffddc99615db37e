"""Error and time of each estimator, beside R's bridgesampling on the same draws and density."""

import shutil
import sys
import time

import numpy as np
import r_peer
from runs import HELD_OUT, OWN, REFERENCE, arguments, build, posteriors, table, truth

import pymc_bridge as pmb
from pymc_bridge.adapters.draws import read_draws
from pymc_bridge.adapters.space import Space

# At its default settings nutpie does not converge on nile.
SETTINGS = {"nile": {"target_accept": 0.95}}


def rms(errors):
    return float(np.sqrt(np.mean(np.square(errors))))


def measure(name, case, seeds):
    space, exact = Space(case.model), truth(name, case)[0]
    density, runs, peer = space.density(), [], {"normal": [], "warp3": []}
    for seed, idata in enumerate(posteriors(name, case.model, seeds, **SETTINGS.get(name, {}))):
        start = time.perf_counter()
        result = pmb.marginal_likelihood(idata, case.model, random_seed=seed, progressbar=False)
        seconds = time.perf_counter() - start
        if any("not converged" in problem or "stuck" in problem for problem in result.problems):
            continue
        runs.append([*(result.estimates.log_ml - exact), result.mcse, result.reliable, seconds])
        # R gives no result at 1,000 parameters, after a long wait.
        if shutil.which("Rscript") and name in REFERENCE and space.size < 1000:
            points = read_draws(idata, space).points
            function = density.batch
            for method, results in peer.items():
                results.append(
                    r_peer.bridgesampling(
                        lambda x, f=function: f(x[None], False)[0][0], points, method, seed
                    )
                )
    if not runs:
        return {"case": name, "d": space.size, "reliable / converged": "0 / 0"}
    bridge, harmonic, laplace, mcse, reliable, seconds = np.transpose(runs)
    row = {
        "case": name,
        "d": space.size,
        "reliable / converged": f"{reliable.sum():.0f} / {len(runs)}",
        "RMSE": rms(bridge),
        "mcse": float(np.nanmean(mcse)),
        "seconds": float(np.median(seconds)),
        "harmonic bias": float(harmonic.mean()),
        "Laplace error": float(laplace.mean()),
    }
    if peer["normal"]:
        best = min((np.array(r) for r in peer.values()), key=lambda r: rms(r[:, 0] - exact))
        row["R RMSE"], row["R seconds"] = rms(best[:, 0] - exact), float(np.median(best[:, 2]))
        row["R / ours"] = row["R RMSE"] / row["RMSE"]
    print(row, file=sys.stderr, flush=True)
    return row


if __name__ == "__main__":
    options = arguments(__doc__, REFERENCE | OWN | HELD_OUT, seeds=8)
    if not shutil.which("Rscript"):
        print("R's bridgesampling: skipped, no Rscript on PATH")
    rows = [measure(n, case, options.seeds) for n, case in build(options.cases) if case.collapsed]
    table(rows)
    if ratios := [row["R / ours"] for row in rows if "R / ours" in row]:
        print(f"R's error over ours: least {min(ratios):.1f}, median {np.median(ratios):.1f}")
