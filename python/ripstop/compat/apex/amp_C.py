"""The operations that scripts give to `multi_tensor_applier`.

Each takes a chunk size, which only a CUDA launch needs, and a flag that it sets to 1 when it meets
a value that is not finite.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

_Lists = Sequence[Sequence[Tensor]]


@torch.no_grad()
def multi_tensor_scale(chunk_size: int, flag: Tensor, lists: _Lists, scale: float) -> None:
    """`lists` is [inputs, outputs]."""
    _check(flag, lists[0])
    for source, target in zip(*lists, strict=True):
        target.copy_(source.float() * scale)


@torch.no_grad()
def multi_tensor_axpby(
    chunk_size: int, flag: Tensor, lists: _Lists, a: float, b: float, arg_to_check: int
) -> None:
    """`lists` is [xs, ys, outputs]. `arg_to_check` is 0 for x, 1 for y, or -1 for both."""
    _check(flag, [*lists[0], *lists[1]] if arg_to_check < 0 else lists[arg_to_check])
    for x, y, target in zip(*lists, strict=True):
        target.copy_(a * x.float() + b * y.float())


@torch.no_grad()
def multi_tensor_l2norm(
    chunk_size: int, flag: Tensor, lists: _Lists, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """The norm of all tensors together, and each one's if asked for."""
    norms = torch.stack(torch._foreach_norm(list(lists[0]), dtype=torch.float32))
    _check(flag, [norms])
    return norms.norm().reshape(1), norms if per_tensor else norms[:0]


def _check(flag: Tensor, tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        flag.masked_fill_(~tensor.isfinite().all(), 1)
