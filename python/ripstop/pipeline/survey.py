"""Decides where a model is cut, from one micro-batch on the CPU."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, nn

from ripstop import _core
from ripstop.errors import UsageError
from ripstop.evaluation import evaluating
from ripstop.pipeline.blocks import blocks_of
from ripstop.pipeline.layout import Cut, Layout
from ripstop.pipeline.options import Wish
from ripstop.pipeline.structure import Structure, structure_of
from ripstop.pipeline.trial import Trial
from ripstop.weights import plain_name


def survey(
    model: nn.Module,
    parameters: Mapping[str, Tensor],
    loss: Callable[[], Tensor],
    wish: Wish,
    goal: _core.PartitionGoal,
    validate: Callable[[], object] | None = None,
) -> _core.Split:
    """`parameters` has the state's names. `loss` and `validate` each run the model on one batch."""
    trial = Trial(model, parameters, loss)
    blocks = blocks_of(model, wish.split_at)
    with trial.fresh():
        structure = structure_of(blocks, parameters.values(), loss)
    firsts = _named_cuts(structure, wish.split_at)
    cuts = set(firsts[1:]) if wish.split_at else _free_cuts(structure)
    layers = _measure(structure, cuts, trial)
    if not wish.split_at:
        firsts = _core.partition(layers, goal)
    layout = _layout_of(structure, firsts, blocks, parameters)
    where = " and ".join(cut.block for cut in layout.cuts)
    try:
        difference = trial.difference(layout)
        if validate is not None:  # Or it would fail only after an epoch.
            with evaluating(model):
                trial.fly(layout, validate)
    except Exception as error:
        error.add_note(f"It happened with the model cut before {where}. Try another split_at.")
        raise
    if difference is not None:
        raise UsageError(
            f"the model cannot be cut before {where}: {difference} then differs from the whole "
            "model's. Something passes the cut other than as an argument of that module, such as "
            "an attribute, a buffer or a detached tensor. Pass it so, or choose another cut with "
            "split_at."
        )
    return _core.split_of(layers, firsts, goal, layout.text())


def _named_cuts(structure: Structure, split_at: Sequence[str]) -> list[int]:
    """A container's name stands for its first block."""
    firsts = [0]
    for name in split_at:
        within = (
            index
            for index, layer in enumerate(structure.layers)
            if f"{layer.name}.".startswith(f"{name}.")
        )
        index = next(within, None)
        if index is None:
            obstacle = "the model does not call it, or it passes no gradient on"
        elif index in firsts[1:]:
            obstacle = "split_at has that place twice"
        else:
            obstacle = structure.layers[index].obstacle
        if obstacle or index is None:
            others = [layer.name for layer in structure.layers if not layer.obstacle]
            way = f"It can be cut before {_some(others)}." if others else "Train it with stages=1."
            raise UsageError(f"the model cannot be cut before {name}: {obstacle}. {way}")
        firsts.append(index)
    return sorted(firsts)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names if len(names) <= 8 else [*names[:4], "...", *names[-3:]])


def _free_cuts(structure: Structure) -> set[int]:
    if cuts := structure.steady_cuts():
        return cuts
    first, *others = structure.layers
    reasons = [f"before {o.name}, {o.obstacle or 'it would part tied weights'}" for o in others[:3]]
    raise UsageError(
        f"the model cannot be cut: {'; '.join(reasons) or f'{first.name} is its only block'}. A "
        "stage must begin at a module whose arguments are all that later code needs of earlier "
        "modules. Name one with split_at, or train with stages=1."
    )


def _measure(structure: Structure, cuts: set[int], trial: Trial) -> list[_core.Layer]:
    timed = [structure.layers[index] for index in sorted({0, *cuts})]
    seconds = trial.times({layer.name: layer.block for layer in timed})
    used: list[list[Tensor]] = [[] for _ in structure.layers]
    for parameter, users in structure.users.items():
        for index in users:
            used[index].append(parameter)
    return [
        _core.Layer(
            layer.name,
            index in cuts,
            seconds.pop(layer.name, 0),
            sum(p.numel() for p in own),
            sum(p.nbytes for p in own if p.requires_grad),
            sum(t.nbytes for t in (*own, *layer.block.buffers()) if _is_fixed(t)),
            layer.activation_bytes,
        )
        for index, (layer, own) in enumerate(zip(structure.layers, used, strict=True))
    ]


def _is_fixed(tensor: Tensor) -> bool:
    return not (tensor.requires_grad or tensor.is_sparse)


def _layout_of(
    structure: Structure,
    firsts: Sequence[int],
    blocks: Mapping[str, nn.Module],
    parameters: Mapping[str, Tensor],
) -> Layout:
    def stages_of(layers: set[int]) -> list[int]:
        return sorted({bisect_right(firsts, index) - 1 for index in layers})

    held = {parameter: stages_of(users) for parameter, users in structure.users.items()}
    holders = {name: held[parameter] for name, parameter in parameters.items()}
    runners = {}
    for name, block in blocks.items():
        calls = {index for index, layer in enumerate(structure.layers) if layer.name == name}
        needed = [held[parameter] for parameter in block.parameters()]
        if calls or needed:
            runners[name] = [s for s in range(len(firsts)) if all(s in h for h in needed)]
        for inner, module in block.named_modules(prefix=f"model.{name}") if calls else ():
            for key in (*module._buffers, "_extra_state"):
                holders[plain_name(f"{inner}.{key}")] = stages_of(calls)
    cuts = [Cut(structure.layers[i].name, structure.layers[i].inputs) for i in firsts[1:]]
    return Layout(runners, cuts, holders)
