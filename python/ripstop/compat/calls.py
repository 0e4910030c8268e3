"""Calls a script's own functions, which often leave out their last parameters."""

import inspect
from collections.abc import Callable
from typing import Any


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """With as many of the arguments as it takes."""
    kinds = [parameter.kind for parameter in inspect.signature(function).parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        arguments = arguments[: sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)]
    return function(*arguments)


def call_method(owner: object, name: str, *arguments: Any) -> None:
    """As `call`, if there is such a method."""
    if (method := getattr(owner, name, None)) is not None:
        call(method, *arguments)
