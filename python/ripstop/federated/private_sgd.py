"""DP-SGD through Opacus, with the core's secret noise and batches in place of seeded ones."""

import secrets
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from opacus.validators import ModuleValidator
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

from ripstop import randomness
from ripstop.federated import _core
from ripstop.federated.discretion import Refusal


class PoissonBatches:
    """As many batches as `loader` has, each with every sample by chance. An empty one is None."""

    def __init__(self, loader: Any, data: Any) -> None:
        self._samples = len(data)
        if not (
            isinstance(loader, DataLoader)
            and loader.dataset is data
            and loader.batch_size is not None
            and type(loader.sampler) in (RandomSampler, SequentialSampler)
        ):
            raise Refusal(text="DP-SGD draws its own batches, from a DataLoader without a sampler")
        if len(loader) == 0:
            raise Refusal(text="the plan's loader gives no batch")
        self._loader = loader
        self.expected_size = max(1, self._samples // len(loader))

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        def collate(samples: list[Any]) -> Any:
            return self._loader.collate_fn(samples) if samples else None

        drawn = (_core.draw_batch(self._samples, 1 / len(self)) for _ in range(len(self)))
        data, workers = self._loader.dataset, self._loader.num_workers
        return iter(DataLoader(data, batch_sampler=drawn, collate_fn=collate, num_workers=workers))


class _Clipper(DPOptimizer):  # type: ignore[misc]
    def add_noise(self) -> None:
        for parameter in self.params:
            noisy = parameter.summed_grad.to("cpu", torch.float64).contiguous()
            deviation = self.noise_multiplier * self.max_grad_norm
            _core.add_noise(noisy.data_ptr(), noisy.numel(), deviation)
            parameter.grad = noisy.to(parameter).view_as(parameter)


class PrivateGradients:
    def __init__(self, model: nn.Module, clipper: _Clipper) -> None:
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        self._clipper = clipper

    def make(self, samples: int) -> None:
        """Turns what backward has left for each sample into a clipped and noisy `.grad`."""
        for parameter in self._clipper.params:
            if samples == 0:
                parameter.grad_sample = parameter.new_zeros((0, *parameter.shape))
            rows = getattr(parameter, "grad_sample", None)
            if not isinstance(rows, torch.Tensor) or len(rows) != samples:
                raise Refusal(
                    text=f"Opacus has no gradient by sample for "
                    f"{self._names.get(parameter, 'a parameter outside the model')}. Each "
                    "parameter must be frozen, or be used in its own module's forward on inputs "
                    "with one row for each sample"
                )
            rows.nan_to_num_(0, 0, 0)  # No noise would hide where one sample has overflowed.
        self._clipper.pre_step()
        for parameter in self._clipper.params:
            parameter.grad_sample = parameter.summed_grad = None


@contextmanager
def private_gradients(
    model: nn.Module, optimizer: Optimizer, batches: PoissonBatches, sigma: float, clip: float
) -> Iterator[PrivateGradients]:
    _check(model)
    # With known dropout masks, one more sample would shift the others' masks and gradients.
    randomness.seed_process(secrets.randbits(64))
    hooked = GradSampleModule(model)
    clipper = _Clipper(
        optimizer,
        noise_multiplier=sigma,
        max_grad_norm=clip,
        expected_batch_size=batches.expected_size,
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            yield PrivateGradients(model, clipper)
    finally:
        hooked.remove_hooks()


def _check(model: nn.Module) -> None:
    """Opacus lets a frozen BatchNorm pass, though it mixes a batch's samples too."""
    for name, module in reversed(list(model.named_modules())):
        if (
            (isinstance(module, _BatchNorm) and module.training)
            or (type(module) in ModuleValidator.VALIDATORS and not ModuleValidator.is_valid(module))
            or GradSampleModule.validate(module)
        ):
            raise Refusal(
                text=f"Opacus cannot handle {name or 'the model'}, a {type(module).__name__}. "
                "Replace it in the plan, as opacus.validators.ModuleValidator.fix does"
            )
