"""Marginal likelihoods, Bayes factors and warm starts for PyMC models."""

from importlib.metadata import version

from pymc_bridge.approximations import Approximation, approximate
from pymc_bridge.comparison import bayes_factor, compare
from pymc_bridge.errors import BridgeError, ReliabilityWarning
from pymc_bridge.evidence import marginal_likelihood
from pymc_bridge.results import BayesFactor, MarginalLikelihood
from pymc_bridge.sampling import sample
from pymc_bridge.warm_starts import WarmStart, warm_start

__version__ = version("pymc-bridge")

__all__ = [
    "Approximation",
    "BayesFactor",
    "BridgeError",
    "MarginalLikelihood",
    "ReliabilityWarning",
    "WarmStart",
    "approximate",
    "bayes_factor",
    "compare",
    "marginal_likelihood",
    "sample",
    "warm_start",
]
