"""What a node may say about an error. An exception's text can quote a row or a path."""

import builtins
import re
import traceback

from ripstop.errors import UsageError


class Refusal(UsageError):
    """Its text has nothing of the node's data or paths, and so goes to the researcher."""

    # By keyword only, so that a DataLoader cannot raise it again with a traceback for its text.
    def __init__(self, *, text: str) -> None:
        super().__init__(text)


def discreet(error: BaseException, plan_file: str) -> str:
    """The exception's type and its place in the plan, which the researcher has written."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == plan_file]
    place = ""
    if frames:
        place = f" at line {frames[-1].lineno}, in {frames[-1].name}: {frames[-1].line!s:.200}"
    elif isinstance(error, SyntaxError) and error.filename == plan_file:
        place = f" at line {error.lineno}"
    if isinstance(error, Refusal):
        return f"{error}{place and f' (the plan,{place})'}"
    kind = type(error).__name__
    missing = getattr(error, "name", None) if isinstance(error, ImportError | NameError) else None
    if hasattr(builtins, kind) and missing and re.fullmatch(r"[\w.]{1,80}", missing):
        kind += f" for {missing}"
    return f"the plan raised {kind}{place}. The message stays in the node's plans.log"
