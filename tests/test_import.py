import subprocess
import sys

import pymc_bridge as pmb


def test_importing_us_loads_nothing_heavy():
    code = "import sys, pymc_bridge; print({'scipy', 'pymc', 'numba', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_every_public_name_loads():
    assert {"marginal_likelihood", "warm_start", "sample"} < set(pmb.__all__)
    assert [getattr(pmb, name).__name__ for name in pmb.__all__] == pmb.__all__
