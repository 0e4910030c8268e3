"""Trains the named cases of the zoo in turn, each as a Job of its own."""

import probe
import torch
import zoo

import ripstop

for name in probe.option("cases"):
    case, optimizer, scheduler = zoo.build(name)
    job = ripstop.Job(
        case.model,
        optimizer,
        engines=case.engines,
        seed=0,
        checkpoint_every=probe.option("checkpoint_every"),
        state={"scheduler": scheduler} if scheduler else {},
    )
    shuffle = name in zoo.RANDOM
    for step in job.steps(
        case.data, batch_size=case.batch_size, epochs=zoo.EPOCHS, shuffle=shuffle
    ):
        probe.step = step.index
        for batch in step:
            probe.reach(f"{name} compute")
            weight = case.weight(batch) if case.weight else None
            step.backward(case.loss(case.model, batch), weight=weight)
        zoo.update(optimizer, scheduler, step.loss)
        probe.reach(f"{name} update")

    probe.note("digest", case=name, digest=ripstop.digest(case.model))
    if not (path := probe.SCRATCH / f"{name}.pt").exists():
        partial = path.with_suffix(f".{probe.WORKER}")
        torch.save(case.model.state_dict(), partial)
        partial.rename(path)
