"""An ordinary torchrun script. It never imports Ripstop."""

import sys

import torch
import torch.distributed as dist

loaded = sorted(name for name in sys.modules if name.startswith("ripstop"))
assert loaded == ["ripstop", "ripstop.backend", "ripstop.errors"], loaded

dist.init_process_group("ripstop")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
model(torch.tensor([dist.get_rank() + 1.0])).backward()
sys.stdout.write(f"{dist.get_backend()} {dist.get_rank()} {model.module.weight.grad.item()}\n")
