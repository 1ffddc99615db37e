from .approximations import Approximation, approximate
from .comparison import average_predictions, bayes_factor, compare
from .errors import BridgeError, ReliabilityWarning
from .evidence import marginal_likelihood
from .inclusion import inclusion_bayes_factors
from .plots import plot_compare, plot_diagnostics, plot_sensitivity
from .results import BayesFactor, MarginalLikelihood
from .sampling import sample
from .sensitivity import prior_sensitivity
from .warm_starts import WarmStart, warm_start

__version__: str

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
