"""What thinwire raises and warns with."""

import warnings


class ThinwireError(Exception):
    """A failure whose message names the cause. Commands print it and exit with status 1."""


class UsageError(ThinwireError, ValueError):
    """A wrong call: a bad spec, option or argument. Commands exit with status 2."""


class NotProvided(ThinwireError, ModuleNotFoundError):
    """A part of another library that `thinwire run --compat` does not stand in for."""


class ThinwireWarning(UserWarning):
    """Training goes on, but not as its author probably expects."""


def warn(message: str) -> None:
    warnings.warn(message, ThinwireWarning, stacklevel=2)


class WarnOnce:
    has_warned = False

    def __call__(self, message: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            warn(message)
