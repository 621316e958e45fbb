"""What this package raises for input that the user can mend."""


class ModelError(Exception):
    """Weights, a head or their inputs are unusable. The message says which, and what to do."""
