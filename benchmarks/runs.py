"""What the benchmarks share: the cases, their true evidence, and posterior draws kept on disk."""

import json
import logging
import os
import signal
import time
import warnings
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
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
logging.getLogger("pymc_bridge").setLevel(logging.ERROR)
warnings.simplefilter("ignore")


class Skipped(Exception):
    """A measurement cannot be made here. The message says why."""


def require(module):
    if find_spec(module) is None:
        raise Skipped(f"{module} is not installed")


def timed(function, *arguments, **options):
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


@contextmanager
def capped(seconds=300):
    def stop(*_):
        raise Skipped(f"over {seconds} s")

    signal.signal(signal.SIGALRM, stop)
    signal.alarm(seconds)
    try:
        yield
    except SystemError:  # Numba wraps what is raised while its code runs.
        if signal.alarm(0):
            raise
        stop()
    finally:
        signal.alarm(0)


def cell(value):
    if not isinstance(value, float):
        return str(value)
    if np.isnan(value):
        return ""
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return np.format_float_positional(value, 2, fractional=False, trim="-")


def geometric(values):
    return float(np.exp(np.log(values).mean()))


def rms(errors):
    return float(np.sqrt(np.mean(np.square(errors))))


def truth(name, case=None):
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


def posterior(name, model, seed, **settings):
    """Return 4 x 1000 nutpie draws."""
    path = CACHE / "-".join(map(str, [name, *settings.values(), f"{seed}.nc"]))
    if not path.exists():
        require("nutpie")
        import nutpie

        compiled = nutpie.compile_pymc_model(model)
        idata = nutpie.sample(
            compiled, chains=4, tune=1000, seed=seed, progress_bar=False, **settings
        )
        kept = {group: idata[group].to_dataset() for group in ("posterior", "sample_stats")}
        kept["sample_stats"] = kept["sample_stats"][["logp", "diverging"]]
        xr.DataTree.from_dict({k: v.drop_attrs() for k, v in kept.items()}).to_netcdf(path)
    with xr.open_datatree(path) as stored:
        return stored.load()
