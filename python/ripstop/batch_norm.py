"""Batch normalisation with the statistics of all ranks' samples, on any device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.modules.batchnorm import _BatchNorm

from ripstop.errors import UsageError


class SharedBatchNorm(_BatchNorm):
    """The ranks' batches may differ in size, or be empty. A subclass says how ranks communicate."""

    def _ranks(self) -> int:
        raise NotImplementedError

    def _sum(self, tensor: Tensor) -> Tensor:
        """Sums a float64 vector over the ranks: once in forward, and once in backward."""
        raise NotImplementedError

    def _shares_statistics(self) -> bool:
        return self.training

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2 or input.shape[1] != self.num_features:
            raise UsageError(
                f"{type(self).__name__} takes a batch of the shape (N, {self.num_features}, ...), "
                f"but got {tuple(input.shape)}."
            )

    def forward(self, input: Tensor) -> Tensor:
        if not self._shares_statistics() or self._ranks() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        with torch.no_grad():
            mean, variance, count = self._statistics(input)
            if self.track_running_stats:
                self._track(mean, variance * count / (count - 1).clamp(min=1))
            inverse_std = (variance + self.eps).rsqrt()
        output: Tensor = _Normalize.apply(
            input, self.weight, self.bias, mean, inverse_std, count, self._sum
        )
        return output

    def _statistics(self, input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Moments about zero can be summed, and in float64 their difference keeps its digits."""
        channels = self.num_features
        moments = input.new_zeros(2 * channels + 1, dtype=torch.float64)
        if input.numel():
            variance, mean = torch.var_mean(_widened(input), _sample_dims(input), correction=0)
            mean = mean.double()
            moments = torch.cat([mean, variance + mean.square(), mean.new_ones(1)])
            moments *= input.numel() // channels
        sums, squares, count = self._sum(moments).split([channels, channels, 1])
        count = count.clamp(min=1)
        mean = sums / count
        return mean, (squares / count - mean.square()).clamp(min=0), count

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked += 1
        share = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        for running, value in ((self.running_mean, mean), (self.running_var, variance)):
            assert running is not None
            running.lerp_(value.to(running.dtype), share)


class _Normalize(torch.autograd.Function):
    """The gradients of the weight and the bias are this rank's own, like any other parameter's."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        inverse_std: Tensor,
        count: Tensor,
        sum_over_ranks: Callable[[Tensor], Tensor],
    ) -> Tensor:
        gain = inverse_std if weight is None else inverse_std * weight
        ctx.save_for_backward(input, mean, inverse_std, gain, count)
        ctx.sum_over_ranks = sum_over_ranks
        output = _centred(input, mean)
        output *= _per_channel(gain, output)
        if bias is not None:
            output += _per_channel(bias, output)
        return output.to(input.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, mean, inverse_std, gain, count = ctx.saved_tensors
        gradient, centred = _widened(gradient), _centred(input, mean)
        of_bias = gradient.sum(_sample_dims(input))
        of_weight = (gradient * centred).sum(_sample_dims(input)) * inverse_std
        of_input = None
        if ctx.needs_input_grad[0]:
            offset, slope = (ctx.sum_over_ranks(torch.cat([of_bias, of_weight])) / count).chunk(2)
            of_input = centred.mul_(_per_channel(-slope * inverse_std, centred)).add_(gradient)
            of_input.sub_(_per_channel(offset, centred)).mul_(_per_channel(gain, centred))
        results = (of_input, of_weight, of_bias, None, None, None, None)
        return tuple(r if on else None for r, on in zip(results, ctx.needs_input_grad, strict=True))


def _sample_dims(batch: Tensor) -> list[int]:
    return [0, *range(2, batch.ndim)]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _per_channel(values: Tensor, batch: Tensor) -> Tensor:
    return values.to(batch.dtype).view(-1, *[1] * (batch.ndim - 2))


def _centred(batch: Tensor, mean: Tensor) -> Tensor:
    batch = _widened(batch)
    return batch - _per_channel(mean, batch)
