"""A plan as it travels: source text, and the name of a class in it."""

import ast
import hashlib
import linecache
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ripstop.errors import UsageError
from ripstop.federated.discretion import Refusal
from ripstop.federated.excerpt import excerpt
from ripstop.text_files import read_text

if TYPE_CHECKING:
    from ripstop.federated.plan import Plan

MODULE_NAME = "__plan__"

PlanLike = type | str | PathLike[str]


def source_in(path: Path) -> str:
    """The same text, and so the same hash, however an editor has saved the file."""
    source = re.sub(r"\r\n?", "\n", read_text(path))
    try:
        ast.parse(source, path.name)
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{path} is not valid Python: {error}.") from None
    return source


@dataclass(frozen=True)
class Code:
    source: str
    name: str
    """Empty for the last plan that the source defines."""

    @classmethod
    def of(cls, plan: PlanLike) -> "Code":
        """A class, or a file as "plan.py" or "plan.py:Name"."""
        if isinstance(plan, type) and hasattr(plan, "_as_plan"):
            return cls(excerpt(plan), plan.__name__)
        if not isinstance(plan, str | PathLike):
            raise UsageError(f"plan must be a subclass of Plan or a file, but is {plan!r}.")
        named = re.fullmatch(r"(.+\.py):(\w+)", fspath(plan))
        return cls(source_in(Path(named[1] if named else plan)), named[2] if named else "")

    @property
    def hash(self) -> str:
        return hashlib.sha256(self.source.encode()).hexdigest()

    @property
    def file_name(self) -> str:
        """In tracebacks."""
        return f"plan-{self.hash[:16]}.py"

    def build(self, args: Mapping[str, Any]) -> "Plan":
        """Runs the source in a new module. As text, no coding line can give it another sense."""
        module = sys.modules[MODULE_NAME] = ModuleType(MODULE_NAME)
        lines = [f"{line}\n" for line in self.source.split("\n")]
        linecache.cache[self.file_name] = len(self.source), None, lines, self.file_name
        exec(compile(self.source, self.file_name, "exec", dont_inherit=True), vars(module))
        plans = [
            value
            for name, value in vars(module).items()
            if isinstance(value, type) and value.__module__ == MODULE_NAME
            if hasattr(value, "_as_plan") and self.name in ("", name)
        ]
        if not plans:
            raise Refusal(text=f"the plan's source defines no plan {self.name}".strip())
        chosen: Any = plans[-1]
        plan: Plan = chosen._as_plan(args)
        return plan
