"""The Horovod example, on files in the format of Fashion-MNIST."""

import gzip
import runpy
import sys
from pathlib import Path

import torch
from torch.utils.data import DistributedSampler

from horovod_ranks import Ranks
from ripstop.compat import aliases

EXAMPLE = Path(__file__).parents[2] / "examples/horovod_torch.py"


def run_and_repeat_alone(rank, size, folder):
    aliases.add()
    example = runpy.run_path(str(EXAMPLE))
    sys.argv[1:] = ["--data", str(folder), "--save", str(folder / "weights")]
    example["main"]()
    if rank == 0:
        torch.manual_seed(0)
        model, data = example["cnn"](), example["load"](folder, "train")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02 * size, momentum=0.9)
        for indices in torch.tensor(list(DistributedSampler(data, 1, 0))).split(32 * size):
            x, y = data[indices]
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        torch.testing.assert_close(torch.load(folder / "weights"), model.state_dict())


def test_the_example_trains_like_one_process_with_the_whole_batch(tmp_path):
    for split in "train", "t10k":
        for name, header, count, limit in ("images-idx3", 16, 784, 256), ("labels-idx1", 8, 1, 10):
            data = bytes(header) + torch.randint(limit, (192 * count,)).byte().numpy().tobytes()
            (tmp_path / f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(data))
    with Ranks("aa") as job:
        job.run(run_and_repeat_alone, tmp_path)
