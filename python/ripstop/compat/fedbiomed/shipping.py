"""The source in which a plan travels. It names all that runs, so that its hash covers that."""

import ast
from os import PathLike
from pathlib import Path

from ripstop.errors import UsageError
from ripstop.federated.code import Code, source_in
from ripstop.federated.excerpt import excerpt

_PRELUDE = "from ripstop.compat.fedbiomed.prelude import *"
_PROVIDED = ("DataLoader", "DataManager", "F", "datasets", "nn", "torch", "transforms")


def with_prelude(source: str) -> str:
    body = ast.parse(source).body
    futures = [node for node in body if getattr(node, "module", None) == "__future__"]
    lines = source.split("\n")
    if _PRELUDE not in lines:
        lines.insert((futures[-1].end_lineno or 0) if futures else 0, _PRELUDE)
    return "\n".join(lines)


def code_of(plan: object, path: str | PathLike[str] | None) -> Code:
    """A class, or with a file a class or its name. An instance stands for its class."""
    kind = plan if isinstance(plan, type | str) else type(plan)
    if not (isinstance(kind, str) or hasattr(kind, "_as_plan")):
        raise UsageError(f"a training plan must be a subclass of TorchTrainingPlan, not {plan!r}.")
    if path is not None:
        name = kind if isinstance(kind, str) else kind.__name__
        return Code(with_prelude(source_in(Path(path))), name)
    if isinstance(kind, str):
        raise UsageError(f"model_class is the name {kind!r}, so it needs a model_path.")
    code: Code | None = vars(kind).get("_code")  # Of a class that an experiment has built.
    return code or Code(with_prelude(excerpt(kind, _PROVIDED)), kind.__name__)
