"""The promise holds for data and models as people have them."""

import pytest
import zoo
from torch import nn

from harness import Fault, muster

GROUPS = {
    "samplers": (
        "workloads",
        [
            "weighted_sampler",
            "sampler_with_its_own_generator",
            "sampler_that_follows_the_loss",
            "batch_sampler",
        ],
    ),
    "lengths": ("workloads", ["stream", "step_limits", "growing_engines"]),
    "models": (
        "workloads",
        [
            "gan_with_two_passes",
            "gan_with_alternating_steps",
            "averaging_and_early_stopping",
            "custom_step_and_metrics",
        ],
    ),
    "precision": ("workloads", ["bf16", "fp16"]),
    "compiled": ("workloads", ["compiled"]),
    "transformers": ("hugging_face", ["causal_with_tied_weights", "lora"]),
    "datasets": ("hugging_face", ["map_style_data", "streaming_data"]),
}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.long
def test_three_workers_with_a_kill_a_joiner_and_a_resume_equal_one(start, group):
    module, cases = GROUPS[group]
    script = {"script": "train_workloads.py", "module": module, "cases": cases}
    alone = start(workers=1, **script).finish()

    directory = None
    for case in cases:
        faults = [Fault("kill", f"{case} compute", 1), muster(4, f"{case} update")]
        faults += [Fault("stop_job", f"{case} update", 5)]
        run = start(workers=3, faults=faults, directory=directory, **script).finish(143)
        directory = run.dir
        last = [n["worker"] for n in run.notes("update") if (n["case"], n["step"]) == (case, 5)]
        assert len(last) == 3
        assert 4 in last
    resumed = start(workers=2, directory=directory, **script).finish()

    resumed.assert_equals(alone)
    assert resumed.steps() == alone.steps()
    assert resumed.causes() == ["died"] * len(cases)
    if group == "compiled":
        zoo.mlp(nn.Dropout(0.1)).load_state_dict(resumed.weights(), strict=True)


def test_a_sampler_that_differs_between_workers_stops_the_job(start):
    script = {"script": "train_workloads.py", "module": "workloads", "cases": ["fickle_sampler"]}
    run = start(workers=2, faults=[muster(0, "fickle_sampler update")], **script).finish(1)
    assert "different samples for epoch 1" in run.stderr
