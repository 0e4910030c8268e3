"""The job that `ripstop doctor` runs. Its folder goes on the path, and so has nothing else."""

import json
import os
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

import ripstop


def facts(device: torch.device) -> dict[str, str]:
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    back_ends = [name for name in ("gloo", "nccl", "mpi") if dist.is_backend_available(name)]
    return {
        "PyTorch": f"{torch.__version__}, with {torch.backends.cpu.get_cpu_capability()} kernels",
        "GPUs": ", ".join(gpus) or "none",
        "workers use": device.type,
        "back ends": ", ".join(["shared memory", *back_ends]),
    }


def main() -> None:
    ripstop.seed(0)
    data = TensorDataset(torch.randn(320, 8), torch.randint(3, (320,)))
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 3))
    optimizer = torch.optim.AdamW(model.parameters())
    job = ripstop.Job(model, optimizer, engines=4)
    is_victim = "--kill" in sys.argv and os.environ["RIPSTOP_WORKER"] == "1"
    for step in job.steps(data, batch_size=8):
        for x, y in step:
            step.backward(nn.functional.cross_entropy(model(x), y))
        if is_victim and step.index == 5:
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.step()
    if ripstop.is_leader():
        print(json.dumps({"digest": ripstop.digest(model), "facts": facts(job.device)}))


if __name__ == "__main__":
    main()
