"""The modules between which a model may be cut, and a way to come between them and their caller."""

import difflib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ripstop.errors import UsageError

_CONTAINERS = nn.Sequential | nn.ModuleList | nn.ModuleDict

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Interceptor = Callable[[str, Callable[[Arguments], Any], Arguments], Any]
"""Gets a block's name, the way to run it, and its arguments."""


def check_names(model: nn.Module, names: Collection[object]) -> None:
    if _is_compiled(model):
        raise UsageError("a compiled model cannot be split. Compile its blocks instead.")
    known = [name for name, _ in model.named_modules() if name]
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name), known) or known[:3]
            raise UsageError(
                f"split_at names {name!r}, which is no module of the model. Use a name from "
                f"model.named_modules(), such as {' or '.join(map(repr, close))}."
            )


def blocks_of(model: nn.Module, split_at: Collection[str] = ()) -> dict[str, nn.Module]:
    """Repeated modules are blocks, and so is whatever stands beside the lists that they are in."""
    blocks: dict[str, nn.Module] = {}

    def look_into(parent: nn.Module, prefix: str) -> None:
        repeated = _repeated(parent)
        for key, child in parent.named_children():
            name = prefix + key
            is_all = _size(child) == _size(model)
            wraps = is_all or _holds_repeats(child)
            opens = isinstance(child, _CONTAINERS) or (wraps and child not in repeated)
            opens = opens or any(cut.startswith(f"{name}.") for cut in split_at)
            if opens and any(True for _ in child.children()) and not _is_compiled(child):
                look_into(child, f"{name}.")
            elif child not in blocks.values():
                blocks[name] = child

    look_into(model, "")
    return blocks


def _is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def _size(module: nn.Module) -> int:
    return sum(1 for _ in module.parameters())


def _repeated(parent: nn.Module) -> list[nn.Module]:
    children = [c for c in parent.children() if _size(c)] if isinstance(parent, _CONTAINERS) else []
    kinds = Counter(map(type, children))
    return [child for child in children if kinds[type(child)] > 1]


def _holds_repeats(module: nn.Module) -> bool:
    return any(_repeated(inner) for inner in module.modules())


@contextmanager
def intercepted(blocks: Mapping[str, nn.Module], interceptor: Interceptor) -> Iterator[None]:
    """Sends calls of the blocks to `interceptor`, except those that a block makes itself."""
    inside = False

    def stand_in(name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal inside
            if inside:
                return forward(*args, **kwargs)
            inside = True
            try:
                return interceptor(name, lambda a: forward(*a[0], **a[1]), (args, kwargs))
            finally:
                inside = False

        return call

    earlier = [(block, vars(block).get("forward")) for block in blocks.values()]
    for name, block in blocks.items():
        vars(block)["forward"] = stand_in(name, block.forward)
    try:
        yield
    finally:
        inside = True  # A checkpoint may have kept a stand-in for its backward pass.
        for block, own in earlier:
            if own is None:
                del vars(block)["forward"]
            else:
                vars(block)["forward"] = own


def tensors_in(value: Any, path: str = "") -> dict[str, Tensor]:
    """Those in nested tuples, lists and dicts, by where they are."""
    if isinstance(value, Tensor):
        return {path: value}
    if not isinstance(value, tuple | list | dict):
        return {}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {p: t for key, item in items for p, t in tensors_in(item, f"{path}/{key}").items()}


def with_tensors(value: Any, tensors: Mapping[str, Tensor], path: str = "") -> Any:
    """`value`, with other tensors at those paths."""
    if path in tensors:
        return tensors[path]
    if not any(other.startswith(f"{path}/") for other in tensors):
        return value
    if isinstance(value, dict):
        return {key: with_tensors(item, tensors, f"{path}/{key}") for key, item in value.items()}
    items = [with_tensors(item, tensors, f"{path}/{i}") for i, item in enumerate(value)]
    return value._make(items) if hasattr(value, "_make") else type(value)(items)
