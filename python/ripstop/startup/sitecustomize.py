"""Python imports this as it starts. It may be any Python, with or without Ripstop."""

import os
import sys


def _set_up() -> None:
    try:
        from ripstop.compat import aliases
        from ripstop.launch import tracebacks
    except ImportError:
        return
    aliases.add()
    tracebacks.hand_to_launcher()


def _run_the_hidden_one() -> None:
    """The system or the user may have a sitecustomize too."""
    this = sys.modules.pop(__name__)
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    try:
        _run_the_hidden_one()
    finally:
        _set_up()
