"""The experiments of the samples. It runs their first round with `begin`, and else their second."""

import sys
from pathlib import Path

import torch
from fedbiomed.researcher.experiment import Experiment
from safetensors.torch import load_file

from ripstop import federated

HERE = Path(__file__).parent
DP_ARGS = {"type": "central", "sigma": 8, "clip": 0.1}

own = federated.Experiment(
    HERE / "plan.py",
    tags="table",
    training=federated.Training(dp_args=DP_ARGS),
    aggregator=federated.FedAdam(),
    dir="experiment",
)
if "begin" in sys.argv:
    own.run(1)
    Experiment(
        ["table"],
        model_path=str(HERE / "fedbiomed_plan.py"),
        model_class="Line",
        training_args={"dp_args": DP_ARGS},
        save_breakpoints=True,
    ).run(1)
else:
    stored = load_file("experiment/final.safetensors")
    assert all(torch.equal(tensor, stored[name]) for name, tensor in own.model.state_dict().items())
    print("epsilons", *(done.replies["a"].epsilon for done in own.run(2)))
    theirs = Experiment.load_breakpoint()
    assert (theirs.round_current(), theirs.run(1), len(theirs.aggregated_params())) == (1, 1, 2)
