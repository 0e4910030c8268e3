"""Train on Fashion-MNIST with an ordinary script for DDP and Apex.

ripstop launch -np 2 python examples/apex_ddp.py --opt-level O2 --checkpoint apex.pt
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from apex import amp
from apex.optimizers import FusedAdam
from apex.parallel import DistributedDataParallel, convert_syncbn_model
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from fashion_mnist import find_data, load


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on Fashion-MNIST with DDP and Apex.")
    parser.add_argument("--opt-level", default="O1", help="O0, O1, O2 or O3")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--data", type=Path, help="a folder with the four idx files")
    parser.add_argument("--checkpoint", type=Path, help="written each epoch, and resumed from")
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", init_method="env://")
    folder = args.data or find_data()
    train_set, test_set = load(folder, "train"), load(folder, "t10k")
    sampler: DistributedSampler[object] = DistributedSampler(train_set)

    torch.manual_seed(0)
    layers = [nn.Flatten(), nn.Linear(784, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10)]
    model = convert_syncbn_model(nn.Sequential(*layers)).to(device)
    optimizer = FusedAdam(model.parameters(), lr=2e-3)
    model, optimizer = amp.initialize(model, optimizer, opt_level=args.opt_level)

    first_epoch, parts = 0, {"model": model, "optimizer": optimizer, "amp": amp}
    if args.checkpoint and args.checkpoint.exists():
        saved = torch.load(args.checkpoint, map_location=device)
        first_epoch = saved["epochs"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    model = DistributedDataParallel(model)

    for epoch in range(first_epoch, args.epochs):
        sampler.set_epoch(epoch)
        model.train()
        for images, labels in DataLoader(train_set, batch_size=64, sampler=sampler):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            with amp.scale_loss(loss, optimizer) as scaled_loss:
                scaled_loss.backward()
            nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1.0)
            optimizer.step()

        if dist.get_rank() == 0:
            images, labels = (tensor.to(device) for tensor in test_set.tensors)
            with torch.no_grad():
                accuracy = (model.eval()(images).argmax(1) == labels).float().mean()
            print(f"epoch {epoch + 1}: loss {loss:.6f}, test accuracy {accuracy:.2%}")
            if args.checkpoint:
                state = {name: part.state_dict() for name, part in parts.items()}
                torch.save({**state, "epochs": epoch + 1}, args.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
