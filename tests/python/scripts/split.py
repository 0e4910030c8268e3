"""Trains the models of split_models.py one after the other, in as many stages as the plan says."""

import probe
import split_models
import torch
from safetensors.torch import save_file

import ripstop


class Watch(ripstop.Callback):
    def __init__(self, name):
        self.name = name

    def on_step_end(self, trainer, step):
        probe.step = step.index + 1
        held = {n: p for n, p in trainer.model.named_parameters() if not p.isnan().any()}
        if probe.option("note_holdings"):
            probe.note(
                "holding",
                step=step.index,
                names=list(held),
                bytes=sum(p.untyped_storage().nbytes() for p in trainer.model.parameters()),
                states=len(trainer.optimizer.state),
            )
        for point in ("update", f"{self.name} update"):
            probe.reach(point)
        if probe.reach("save"):
            trainer.model.state_dict()
        if probe.reach("drift"):
            trainer.job.state["worker"] = probe.WORKER


def watch_block(name, block):
    """Fault points within the stage that holds the block."""

    def hook(module, _, output):
        if probe.step >= 0 and not any(p.isnan().any() for p in module.parameters()):
            probe.reach(name if module.training else f"{name} evaluation")
            if output.requires_grad:
                output.register_hook(lambda _: (probe.reach(f"{name} backward"), None)[1])

    block.register_forward_hook(hook)


def train(name):
    ripstop.seed(0)
    case = getattr(split_models, name)()
    model = case.model
    if hasattr(model, "first"):
        watch_block("first", model.first)
        watch_block("head", model.head)
    optimizer = case.optimizer(model.parameters())
    pipeline = probe.option("pipeline")
    trainer = ripstop.Trainer(
        model,
        optimizer,
        case.loss_fn,
        engines=probe.option("engines", 5),
        scheduler=torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3),
        clip_norm=0.3,
        callbacks=[Watch(name), *case.options.pop("callbacks", [])],
        checkpoint_every=probe.option("checkpoint_every"),
        stages=probe.option("stages", 1),
        split_at=probe.option("split_at", {}).get(name),
        pipeline=pipeline and ripstop.Pipeline(**pipeline),
        **case.options,
    )
    loading = {"batch_size": 2, "collate_fn": case.collate_fn}
    history = []
    for _ in range(probe.option("calls", 1)):
        probe.step = -1
        epochs, workers = probe.option("epochs", 2), probe.option("loader_workers", 0)
        data = {"train_set": case.samples, "val_set": case.samples[:9], **loading, **case.order}
        history += trainer.fit(**data, epochs=epochs, loader_workers=workers)
        optimizer.param_groups[0]["lr"] /= 2
    if ripstop.is_leader():
        tensors = {n: t.contiguous().clone() for n, t in model.state_dict().items()}
        tensors |= {f"best.{n}": t.contiguous() for n, t in trainer.best.state_dict.items()}
        save_file({n: t.clone() for n, t in tensors.items()}, probe.SCRATCH / f"{name}.safetensors")
    afterwards = trainer.evaluate(case.samples[9:20:2], **loading)
    return {"digest": ripstop.digest(model), "history": history, "afterwards": afterwards}


probe.reach("start")
probe.note("result", outcome={name: train(name) for name in probe.option("models", ["sequential"])})
