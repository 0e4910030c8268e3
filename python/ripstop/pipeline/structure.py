"""Where a model can be cut, as autograd's graph of one micro-batch shows it.

A layer lasts from one block's call to the next. A stage can begin with a layer if all that flows
from earlier layers to this or later ones is among its block's arguments.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ripstop import _core
from ripstop.errors import UsageError
from ripstop.pipeline.blocks import Arguments, intercepted, tensors_in
from ripstop.pipeline.message import Message

_CHECKPOINTED = "it runs in torch's checkpoint, for which Pipeline(recompute=True) can stand in"


@dataclass
class Layer:
    name: str
    block: nn.Module
    start: int
    """The sequence number of its first node in the graph."""
    sources: set[tuple[Any, int]]
    """The nodes that its block's arguments come from."""
    inputs: list[str]
    obstacle: str = ""
    """Why no stage can begin here."""
    returns_gradient: bool = False
    unknown_result: str = ""
    activation_bytes: int = 0


@dataclass
class Structure:
    layers: list[Layer]
    users: dict[Tensor, set[int]] = field(default_factory=dict)
    """The layers that use each parameter."""

    def steady_cuts(self) -> set[int]:
        """Those among which measurements may choose without changing a bit."""
        cuts = [index for index, layer in enumerate(self.layers) if not layer.obstacle]
        tied = [sorted(users) for weight, users in self.users.items() if weight.requires_grad]
        return set(_core.steady_cuts(cuts, tied))


def structure_of(
    blocks: Mapping[str, nn.Module], parameters: Collection[Tensor], loss: Callable[[], Tensor]
) -> Structure:
    recorder = _Recorder(blocks, parameters)
    with (
        _all_trained(parameters),
        torch.autograd.graph.saved_tensors_hooks(recorder.count, lambda nothing: nothing),
        intercepted(blocks, recorder.intercept),
    ):
        root = loss().grad_fn
    # What has no weights and passes no gradient on, such as rotary positions, runs in every stage.
    active = {
        layer.name
        for layer in recorder.layers
        if layer.returns_gradient or any(True for _ in layer.block.parameters())
    }
    structure = Structure([layer for layer in recorder.layers if layer.name in active])
    if not structure.layers:
        raise UsageError("the model cannot be cut: it calls no modules. Build it from nn.Modules.")
    _follow_graph(structure, root)
    _place_parameters(structure, parameters)
    _find_obstacles(structure.layers)
    return structure


@contextmanager
def _all_trained(parameters: Collection[Tensor]) -> Iterator[None]:
    """So that the cuts hold whatever is frozen, now or later."""
    frozen = [p for p in parameters if not p.requires_grad and p.is_floating_point()]
    try:
        for parameter in frozen:
            parameter.requires_grad_(True)
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


class _Recorder:
    def __init__(self, blocks: Mapping[str, nn.Module], parameters: Collection[Tensor]) -> None:
        self.layers: list[Layer] = []
        self._blocks = blocks
        self._weights = {parameter.untyped_storage().data_ptr() for parameter in parameters}
        self._counted: list[Tensor] = []  # Kept for a layer, so that no address is used twice.

    def intercept(self, name: str, run: Callable[[Arguments], Any], arguments: Arguments) -> Any:
        floats = {p: t for p, t in tensors_in(arguments).items() if t.is_floating_point()}
        flowing = {path: tensor for path, tensor in floats.items() if tensor.grad_fn is not None}
        sources = {(tensor.grad_fn, tensor.output_nr) for tensor in flowing.values()}
        inputs = flowing or {path: t for path, t in floats.items() if not t.requires_grad}
        start = torch._C._autograd._get_sequence_nr()
        layer = Layer(name, self._blocks[name], start, sources, list(inputs))
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
        if not torch._C._is_fwd_grad_enabled() or (hooks and hooks[0] != self.count):
            layer.obstacle = _CHECKPOINTED
        self.layers.append(layer)
        self._counted.clear()
        result = run(arguments)
        layer.returns_gradient = any(t.requires_grad for t in tensors_in(result).values())
        try:
            Message().sketch(result)
        except UsageError as error:
            layer.unknown_result = str(error)
        return result

    def count(self, saved: Tensor) -> None:
        """Takes the place of saving a tensor for the backward pass."""
        if not self.layers or saved.layout != torch.strided:
            return
        storage = saved.untyped_storage()
        known = (other.untyped_storage().data_ptr() for other in self._counted)
        if storage.data_ptr() not in self._weights and storage.data_ptr() not in known:
            self._counted.append(saved.detach())
            self.layers[-1].activation_bytes += storage.nbytes()


def _follow_graph(structure: Structure, root: Any) -> None:
    layers = structure.layers
    starts = [layer.start for layer in layers]

    def layer_of(node: Any) -> int:
        return max(0, bisect_right(starts, node._sequence_nr()) - 1)

    pending, seen = [root] if root is not None else [], {root}
    while pending:
        node = pending.pop()
        for source, output in node.next_functions:
            if source is None:
                continue
            if hasattr(source, "variable"):
                structure.users.setdefault(source.variable, set()).add(layer_of(node))
                continue
            origin = layer_of(source)
            for layer in layers[origin + 1 : layer_of(node) + 1]:
                if (source, output) not in layer.sources:
                    past = f"a result of {layers[origin].name} goes past it"
                    layer.obstacle = layer.obstacle or past
            if source not in seen:
                seen.add(source)
                pending.append(source)


def _place_parameters(structure: Structure, parameters: Collection[Tensor]) -> None:
    for index, layer in enumerate(structure.layers):
        for own in layer.block.parameters():
            structure.users.setdefault(own, set()).add(index)
    users: dict[Tensor, set[int]] = {}
    latest = 0
    for parameter in parameters:  # One that is unused goes with the one before it.
        users[parameter] = structure.users.get(parameter, {latest})
        latest = max(users[parameter])
    structure.users = users


def _find_obstacles(layers: list[Layer]) -> None:
    calls = Counter(layer.name for layer in layers)
    unknown = ""
    for layer in layers:
        if calls[layer.name] > 1:
            layer.obstacle = "the model calls it more than once"
        layer.obstacle = layer.obstacle or unknown
        if layer.unknown_result and not unknown:
            unknown = f"{layer.name} comes before it, and {layer.unknown_result}"
    layers[0].obstacle = "the first stage begins there"
