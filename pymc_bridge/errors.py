"""Every refusal and every doubt."""


class BridgeError(ValueError):
    """No right answer exists for this input. The message gives the cause and the remedy."""


class FitError(BridgeError):
    """The posterior has no usable Gaussian approximation."""


class ReliabilityWarning(UserWarning):
    """A result was computed, but should not be trusted as it stands."""
