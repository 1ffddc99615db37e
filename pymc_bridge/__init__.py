"""Marginal likelihoods, Bayes factors and warm starts for PyMC models."""

from importlib.metadata import version

from pymc_bridge.approximations import Approximation, approximate
from pymc_bridge.comparison import average_predictions, bayes_factor, compare
from pymc_bridge.errors import BridgeError, ReliabilityWarning
from pymc_bridge.evidence import marginal_likelihood
from pymc_bridge.inclusion import inclusion_bayes_factors
from pymc_bridge.plots import plot_compare, plot_diagnostics, plot_sensitivity
from pymc_bridge.results import BayesFactor, MarginalLikelihood
from pymc_bridge.sampling import sample
from pymc_bridge.sensitivity import prior_sensitivity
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
    "average_predictions",
    "bayes_factor",
    "compare",
    "inclusion_bayes_factors",
    "marginal_likelihood",
    "plot_compare",
    "plot_diagnostics",
    "plot_sensitivity",
    "prior_sensitivity",
    "sample",
    "warm_start",
]
