"""Every error that Strop raises on purpose."""


class StropError(Exception):
    """Base of all of Strop's errors."""


class ModelError(StropError):
    """The model is missing, damaged, inconsistent or past a limit."""


class UnsupportedError(StropError):
    """The model is valid but uses something that Strop does not implement."""


class InputError(StropError):
    """An input or option does not fit the model."""


class RunError(StropError):
    """A layer met data that it cannot process, such as an index out of range."""


class Undecided(UnsupportedError):
    """A rank, size or attribute is needed now, but only a call can tell it."""
