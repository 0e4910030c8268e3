"""Says, once, that an option of another system means nothing here."""

import warnings

_said: set[str] = set()


def no_effect(option: str, why: str = "") -> None:
    """`why` is a clause without a full stop."""
    if option not in _said:
        _said.add(option)
        warnings.warn(f"{option} has no effect in Ripstop{why and ': '}{why}.", stacklevel=3)
