"""Mixed precision against torch's own autocast and GradScaler."""

import copy

import pytest
import torch
import zoo
from torch.nn import functional as F
from torch.utils.data import DataLoader

import ripstop
import ripstop.runs
import workloads

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_one_engine_equals_a_plain_loop_under_autocast(name, dtype):
    ripstop.seed(0)
    model, data = zoo.mlp(), zoo.points(64)
    plain = copy.deepcopy(model)
    optimizer, scaler = zoo.sgd(plain), torch.amp.GradScaler("cpu", enabled=name == "fp16")
    for x, y in list(DataLoader(data, 16)) * 4:
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            loss = workloads.steep_loss(plain(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    assert name == "bf16" or 2**3 < scaler.get_scale() < 2**14, "some steps must overflow, not all"

    options = {"engines": 1, "precision": name, "clip_norm": 1.0}
    trainer = ripstop.Trainer(model, zoo.sgd(model), workloads.steep_loss, **options)
    trainer.fit(data, batch_size=16, epochs=4, shuffle=False)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_resume_in_another_precision_is_refused(tmp_path):
    def fit(precision):
        model = zoo.mlp()
        trainer = ripstop.Trainer(model, zoo.sgd(model), F.cross_entropy, precision=precision)
        trainer.fit(data, batch_size=4, workers=1)

    data = zoo.points()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ripstop.runs, "claim_own_folder", lambda: tmp_path / "run")
        fit("bf16")
        with pytest.raises(ripstop.JobFailed, match="precision='bf16' and this script asks"):
            fit("fp32")


def test_what_cannot_be_scaled_is_refused():
    model = zoo.mlp()
    with pytest.raises(ripstop.UsageError, match="precision must be one of"):
        ripstop.Trainer(model, zoo.sgd(model), precision="fp8")
    with pytest.raises(ripstop.UsageError, match="LBFGS takes a closure"):
        ripstop.Trainer(model, torch.optim.LBFGS(model.parameters()), precision="fp16")

    def step_fn(batch, step):
        zoo.classify(model, batch).backward()

    trainer = ripstop.Trainer(model, zoo.sgd(model), precision="fp16", step_fn=step_fn)
    with pytest.raises(ripstop.UsageError, match="must be scaled"):
        trainer.fit(zoo.points(), batch_size=4)
