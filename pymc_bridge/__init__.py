"""Marginal likelihoods, Bayes factors and warm starts for PyMC models."""

from importlib.metadata import version

from pymc_bridge.comparison import bayes_factor, compare
from pymc_bridge.errors import BridgeError, ReliabilityWarning
from pymc_bridge.evidence import marginal_likelihood
from pymc_bridge.results import BayesFactor, MarginalLikelihood

__version__ = version("pymc-bridge")
