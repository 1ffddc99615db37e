"""What the benchmarks share: the cases, their true evidence, and posterior draws kept on disk."""

import argparse
import json
import logging
import os
import warnings
from pathlib import Path

import xarray as xr
from collapse import integrate, integrate_line
from hard_cases import HARD
from held_out_cases import HELD_OUT
from own_cases import OWN
from reference_cases import REFERENCE

CASES = REFERENCE | OWN | HELD_OUT | HARD
TRUTH = Path(__file__).with_name("truth.json")
CACHE = Path(os.environ.get("PMB_CACHE", Path(__file__).with_name(".cache")))

logging.getLogger("pymc").setLevel(logging.ERROR)
warnings.simplefilter("ignore")


def arguments(description, cases, **numbers):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", default=list(cases))
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    return parser.parse_args()


def build(names, cases=CASES):
    for name in names:
        try:
            yield name, cases[name]()
        except FileNotFoundError as missing:
            print(f"{name}: skipped, no {missing.filename} (set PMB_DATA)", flush=True)


def truth(name, case):
    """Return the log evidence and its error. The integration runs once, and is kept on file."""
    known = json.loads(TRUTH.read_text())
    if name not in known:
        if len(case.start) == 1:
            value, error = integrate_line(case.collapsed, case.start[0])
        else:
            # Light tails suit a nearly Gaussian posterior, and heavy ones any other.
            heavy, light = (integrate(case.collapsed, case.start, 4096, 8, df) for df in (4, 40))
            value, error = light if light[1] < heavy[1] / 3 else heavy
        known[name] = {"log_evidence": round(value, 6), "se": round(error, 6)}
        TRUTH.write_text(json.dumps(known, indent=2) + "\n")
    return known[name]["log_evidence"], max(known[name]["se"], 5e-6)


def table(rows):
    """Print rows of dicts as a Markdown table."""

    def cell(value):
        if isinstance(value, float):
            return (
                "" if value != value else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.2g}"
            )
        return str(value)

    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [
        columns,
        ["---"] * len(columns),
        *([cell(r.get(c, "")) for c in columns] for r in rows),
    ]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n", flush=True)


def posteriors(name, model, seeds, **settings):
    """Yield 4 x 1000 nutpie draws for each seed."""
    import nutpie

    CACHE.mkdir(exist_ok=True)
    compiled = None
    for seed in range(seeds):
        path = CACHE / "-".join(map(str, [name, *settings.values(), f"{seed}.nc"]))
        if not path.exists():
            compiled = compiled or nutpie.compile_pymc_model(model)
            idata = nutpie.sample(
                compiled,
                chains=4,
                tune=1000,
                seed=seed,
                save_warmup=False,
                progress_bar=False,
                **settings,
            )
            kept = {group: idata[group].to_dataset() for group in ("posterior", "sample_stats")}
            kept["sample_stats"] = kept["sample_stats"][["logp", "diverging"]]
            xr.DataTree.from_dict({k: v.drop_attrs() for k, v in kept.items()}).to_netcdf(path)
        with xr.open_datatree(path) as stored:
            yield stored.load()
