"""Where models are cut, what is refused, and loading from the meta device. No job runs here."""

import json

import pytest
import split_models
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import ripstop
from harness import assert_same_bits
from ripstop.pipeline.layout import Layout
from ripstop.pipeline.options import Wish
from ripstop.pipeline.survey import survey


def layout_of(model, loss=None, *, stages=None, split_at=None, **pipeline):
    x = torch.linspace(-1, 1, 24).view(4, 6)
    how = ripstop.Pipeline(**pipeline)
    wish = Wish.of(model, stages or (None if split_at else 2), split_at, how)
    parameters = {f"model.{name}": p for name, p in model.named_parameters()}
    loss = loss or (lambda: model(x).square().mean())
    return Layout.read(survey(model, parameters, loss, wish, wish.goal(8, None)).layout)


def cuts(*arguments, **options):
    return [cut.block for cut in layout_of(*arguments, **options).cuts]


class Net(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(6, 6) for _ in range(3))
        self.run = run

    def forward(self, x):
        return self.run(self, x)


def skipping(net, x):
    early = net.a(x)
    return net.c(net.b(early)) + early


def detaching(net, x):
    early = net.a(x)
    return net.c(net.b(early)) * early.detach()


def checkpointing(net, x):
    for block in (net.a, net.b, net.c):
        x = checkpoint(block, x, use_reentrant=False)
    return x


def counting():
    def run(net, x):
        result = net.b(net.a(x))
        net.total += result.detach().sum()
        return result

    net = Net(run)
    net.register_buffer("total", torch.zeros(()))
    return net


def test_resnet_50_is_cut_between_its_blocks_and_left_as_it_was():
    from torchvision.models import resnet50

    model, x = resnet50(num_classes=3), torch.randn(2, 3, 32, 32)
    before, random_state = ripstop.digest(model), torch.get_rng_state()
    found = cuts(model, lambda: model(x).square().mean(), stages=3, balance="memory")
    assert found[0] in ("layer4.0", *(f"layer3.{i}" for i in range(6)))
    assert found[1] == "layer4.1"
    assert ripstop.digest(model) == before
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(p.grad is None for p in model.parameters())


def test_cuts_follow_the_measured_time():
    class Slow(nn.Linear):
        def forward(self, x):
            torch.randn(3_000_000)
            return super().forward(x)

    model = nn.Sequential(Slow(6, 6), *(nn.Linear(6, 6) for _ in range(4)), Slow(6, 6), Slow(6, 6))
    assert cuts(model, stages=3)[1] == "6"
    assert cuts(model, stages=2, balance="memory")[0] in ("3", "4")


def test_a_tied_weight_is_held_by_both_its_stages():
    case = split_models.gpt2()
    batch = case.collate_fn(case.samples[:2])
    layout = layout_of(
        case.model, lambda: case.model(**batch, labels=batch["input_ids"]).loss, stages=3
    )
    assert layout.holders["model.transformer.wte.weight"] == [0, 2]
    assert layout.holders["model.transformer.ln_f.weight"] in ([1], [2])


def test_measured_cuts_keep_neighbours_with_a_tied_weight_together():
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(6)))
    model[3].weight = model[2].weight
    assert cuts(model, stages=5) == ["1", "2", "4", "5"]
    assert layout_of(model, split_at=["3"]).holders["model.2.weight"] == [0, 1]


def test_split_at_reaches_into_a_block():
    def block():
        return Net(lambda net, x: net.c(net.b(net.a(x))))

    assert cuts(nn.Sequential(block(), block()), split_at=["1.c", "0.b"]) == ["0.b", "1.c"]


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (Net(skipping), {"stages": 3}, "can be cut into only 2. Use stages=2"),
        (Net(skipping), {"split_at": ["c"]}, "a result of a goes past it. It can be cut before b"),
        (Net(skipping), {"split_at": ["d"]}, "split_at names 'd', which is no module"),
        (Net(skipping), {"split_at": ["a"]}, "the first stage begins there"),
        (Net(skipping), {"split_at": ["b"], "stages": 3}, "split_at makes 2 stages"),
        (Net(skipping), {"split_at": ["b"], "balance": "memory"}, "balance has no use"),
        (Net(skipping), {"stages": 1}, "no use with one stage"),
        (Net(skipping), {"schedule": "zigzag"}, "schedule must be one of"),
        (Net(detaching), {"split_at": ["c"]}, "before c: the loss then differs from the whole"),
        (Net(lambda n, x: n.a(x) + n.b(x)), {}, "before b, a result of a goes past it"),
        (Net(lambda n, x: n.a(n.a(x))), {}, "calls it more than once"),
        (Net(lambda n, x: n.b(n.a(x))), {"split_at": ["c"]}, "the model does not call it"),
        (Net(checkpointing), {}, "runs in torch's checkpoint"),
        (counting(), {}, "the buffer total in stage 0 then differs"),
        (nn.Linear(6, 6), {}, "it calls no modules"),
        (torch.compile(Net(skipping)), {}, "Compile its blocks instead"),
    ],
)
def test_a_split_that_cannot_work_is_refused_with_the_reason(model, options, words):
    with pytest.raises(ripstop.UsageError, match=words):
        layout_of(model, **options)


def test_a_cut_that_would_fail_only_in_a_validation_is_refused_before_training():
    net = Net(lambda n, x: n.c(n.b(n.a(x))) if n.training else n.c(n.a(x)))
    x, wish = torch.ones(2, 6), Wish.of(net, None, ["b"], None)
    parameters = {f"model.{name}": p for name, p in net.named_parameters()}
    with pytest.raises(ripstop.UsageError, match="calls c, which another stage holds"):
        survey(net, parameters, lambda: net(x).sum(), wish, wish.goal(8, None), lambda: net(x))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"step_fn": lambda batch, step: None}, "takes no step_fn"),
        ({"optimizer": torch.optim.LBFGS}, "LBFGS works on all parameters at once"),
        ({"callbacks": [ripstop.AveragedWeights(nn.Linear(1, 1))]}, "needs the whole model"),
    ],
)
def test_what_needs_the_whole_model_is_refused(options, words):
    model = Net(skipping)
    optimizer = options.pop("optimizer", torch.optim.SGD)(model.parameters())
    with pytest.raises(ripstop.UsageError, match=words):
        ripstop.Trainer(model, optimizer, F.mse_loss, stages=2, **options)


def test_plain_python_needs_workers_and_then_ends_with_the_whole_model(in_process):
    def train(**options):
        ripstop.seed(0)
        case = split_models.sequential()
        optimizer = case.optimizer(case.model.parameters())
        trainer = ripstop.Trainer(case.model, optimizer, case.loss_fn, stages=options.pop("stages"))
        trainer.fit(case.samples[:32], case.samples[:4], batch_size=2, epochs=2, **options)
        return case.model.state_dict() | {"moment": optimizer.state_dict()["state"][9]["exp_avg"]}

    with pytest.raises(ripstop.JobFailed, match=r"fit\(workers=2\)"):
        train(stages=2)
    assert_same_bits(train(stages=2, workers=2), train(stages=1))


def on_meta(build):
    with torch.device("meta"):
        return build()


@pytest.mark.parametrize("name", ["roberta", "gpt2", "llama"])
def test_a_model_on_the_meta_device_computes_like_the_saved_one(tmp_path, name):
    case = getattr(split_models, name)()
    saved = case.model.eval()
    saved.save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(json.loads((tmp_path / "model.safetensors.index.json").read_text())) > 1
    model = on_meta(lambda: type(saved)(saved.config)).eval()
    optimizer = torch.optim.SGD(model.parameters())
    ripstop.load_weights(model, tmp_path)
    batch = case.collate_fn(case.samples[:3])
    torch.testing.assert_close(model(**batch).logits, saved(**batch).logits)
    assert_same_bits(model.state_dict(), saved.state_dict())
    assert not any(p.is_meta for p in optimizer.param_groups[0]["params"])
    assert not any(p.untyped_storage().resizable() for p in model.parameters())  # All are mapped.


def test_loading_converts_types_and_initialises_only_what_is_called_new(tmp_path):
    config = split_models.roberta().model.config
    base = transformers.RobertaModel(config).bfloat16()
    base.save_pretrained(tmp_path)
    model = on_meta(lambda: transformers.RobertaForSequenceClassification(config).float())
    with pytest.raises(ripstop.UsageError, match=r"has no classifier.dense.weight.*new=\["):
        ripstop.load_weights(model, tmp_path)
    ripstop.load_weights(model, tmp_path, new=["classifier"])
    loaded = model.roberta.embeddings.word_embeddings.weight
    assert torch.equal(loaded, base.embeddings.word_embeddings.weight.float())
    assert 0.01 < model.classifier.dense.weight.std() < 0.03


def test_a_file_that_does_not_fit_is_refused_and_never_written(tmp_path):
    file = tmp_path / "model.safetensors"
    save_file(nn.Linear(2, 3).state_dict(), file)
    content = file.read_bytes()
    model = on_meta(lambda: nn.Linear(2, 3))
    with pytest.raises(ripstop.UsageError, match=r"weight is on the meta device.*load_weights"):
        ripstop.Trainer(model, torch.optim.SGD(model.parameters()))
    ripstop.load_weights(model, file)
    model.weight.data.zero_()
    assert file.read_bytes() == content
    with pytest.raises(ripstop.UsageError, match=r"shape \[3, 2\] in .* \[4, 2\] in the model"):
        ripstop.load_weights(on_meta(lambda: nn.Linear(2, 4)), file)
    with pytest.raises(ripstop.UsageError, match="the model has no weights there"):
        ripstop.load_weights(model, file, new=["head"])
    with pytest.raises(ripstop.UsageError, match="offset is not loaded"):
        names = ["offset", "blocks", "unused", "head"]
        ripstop.load_weights(on_meta(split_models.Residual), file, new=names)
    (tmp_path / "cut").write_bytes(content[:-4])
    for path in (tmp_path / "cut", tmp_path / "missing"):
        with pytest.raises(ripstop.StorageError, match=path.name):
            ripstop.load_weights(model, path)
