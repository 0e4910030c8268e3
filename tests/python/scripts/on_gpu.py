"""A Trainer with buffers, dropout, a loss scale and carried tensors, which names no device."""

import probe
import torch
from torch import nn

import ripstop


class Watch(ripstop.Callback):
    def on_step_end(self, trainer, step):
        probe.step = step.index + 1
        state = trainer.job.state
        state["norm"] = state.get("norm", 0) + model[0].weight.detach().norm()
        probe.reach("update")


class Loss(nn.CrossEntropyLoss):
    def forward(self, outputs, targets):
        probe.reach("loss")
        return super().forward(outputs, targets)


ripstop.seed(0)
data = torch.utils.data.TensorDataset(torch.randn(200, 1, 6, 6), torch.randint(3, (200,)))
model = nn.Sequential(
    nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.2), nn.Flatten(), nn.Linear(64, 3)
)
if probe.option("by_hand"):
    model[:4].to("cuda:0")
    model[4].to("cuda:1").register_forward_pre_hook(lambda _, inputs: inputs[0].to("cuda:1"))
trainer = ripstop.Trainer(
    model,
    torch.optim.Adagrad(model.parameters()),
    Loss(None if probe.option("by_hand") else torch.tensor([1.0, 2.0, 3.0])),
    engines=5,
    precision="fp16",
    callbacks=[Watch()],
)
history = trainer.fit(data, data, batch_size=5, epochs=2, loader_workers=1)
norm = float(trainer.job.state["norm"])
probe.note("result", outcome={"device": trainer.job.device.type, "norm": norm, "history": history})
