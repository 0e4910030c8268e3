"""Ripstop's exceptions. The core raises these same classes."""

import math
import operator
from numbers import Real
from typing import Any


class RipstopError(Exception):
    """Base of all expected faults. The message names the cause and the way out."""


class UsageError(RipstopError, ValueError):
    """An argument or the order of calls is wrong."""


class MismatchError(RipstopError):
    """This script's model, settings or data are not those of the job that it joins or resumes."""


class StorageError(RipstopError):
    """The run folder cannot be read, written or locked."""


class JobFailed(RipstopError):
    """The job has failed as a whole."""


class Dismissed(SystemExit):
    """The job no longer needs this worker, so the script ends here."""


class StepVoided(BaseException):
    """A stage has lost all its holders. The Trainer drops the step, and the job rolls back."""


def one_of(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be one of {choices}, but is {value!r}.")


def whole_number(name: str, value: Any, *, least: int, below: int = 2**31) -> int:
    """Returns an argument as an int, or raises UsageError."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise UsageError(f"{name} must be a whole number, but is {value!r}.")
    number = operator.index(value)
    if not least <= number < below:
        bound = f"at least {least}" if number < least else f"below {below}"
        raise UsageError(f"{name} must be {bound}, but is {number}.")
    return number


def real_number(name: str, value: Any, least: float, most: float = math.inf) -> float:
    """Returns an argument as a finite float, or raises UsageError."""
    is_real = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_real and math.isfinite(value) and least <= float(value) <= most):
        bounds = f"from {least:g} to {most:g}" if most < math.inf else f"of at least {least:g}"
        raise UsageError(f"{name} must be a number {bounds}, but is {value!r}.")
    return float(value)
