"""Trains the named workloads of one module in turn, each as a Job of its own."""

import importlib

import probe

import ripstop

workloads = importlib.import_module(probe.option("module"))


class Watch(ripstop.Callback):
    def __init__(self, model):
        probe.step = -1
        model.register_forward_hook(self.on_forward)

    def on_forward(self, model, *_):
        if model.training:
            probe.reach(f"{name} compute")

    def on_step_end(self, trainer, step):
        probe.step = step.index
        probe.reach(f"{name} update")
        probe.note("update", case=name, step=step.index)


outcome = {}
for name in probe.option("cases"):
    ripstop.seed(0)
    models, results = getattr(workloads, name)(Watch)
    outcome[name] = [ripstop.digest(models), repr(results)]
probe.note("result", outcome=outcome)
