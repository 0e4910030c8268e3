"""transformers, peft and datasets against plain PyTorch, in one process."""

import copy

import hugging_face as hf
import pytest
import torch
from safetensors.torch import load_file

import ripstop

pytestmark = pytest.mark.usefixtures("in_process")


def with_labels(samples):
    batch = hf.padded(samples)
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return batch


def trainer_for(model, **options):
    return ripstop.Trainer(model, torch.optim.SGD(model.parameters(), lr=0.0), **options)


@pytest.mark.parametrize("collate", [hf.padded, with_labels])
@pytest.mark.parametrize("lora", [False, True])
def test_the_causal_gradient_is_that_of_one_big_padded_batch(collate, lora):
    ripstop.seed(0)
    model = (hf.with_lora(hf.gpt2(0)) if lora else hf.gpt2(0)).double()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    texts = ["w1", "w2", *hf.texts(13)]  # The first micro-batch has nothing to predict.
    plain, whole = copy.deepcopy(model), with_labels(texts)
    expected = plain(**whole)
    expected.loss.backward()
    targets = whole["labels"][:, 1:]
    hits = (expected.logits[:, :-1].argmax(2) == targets)[targets != -100]

    options = {"batch_size": 2, "shuffle": False, "collate_fn": collate}
    (row,) = trainer_for(model).fit(texts, texts, **options)
    gradients = [[p.grad for p in m.parameters() if p.requires_grad] for m in (model, plain)]
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-7)
    assert row["loss"] == row["val_loss"] == pytest.approx(expected.loss.item())
    assert row["accuracy"] == row["val_accuracy"] == pytest.approx(hits.double().mean().item())


def test_frozen_weights_are_written_once_and_tied_ones_load_strictly(start):
    run = start("train_workloads.py", workers=1, module="hugging_face", cases=["lora"]).finish()
    files = sorted((run.dir / "checkpoints").glob("*.safetensors"))
    states = [load_file(file) for file in files if ".frozen" not in file.name]
    assert len(states) == 3
    assert all("lora_" in name for state in states for name in state)
    assert len(files) == 4
    hf.with_lora(hf.gpt2()).load_state_dict(run.weights(), strict=True)
    hf.with_lora(hf.gpt2()).load_state_dict(load_file(run.dir / "best.safetensors"), strict=True)


@pytest.mark.parametrize("sizes", [[9, 2, 5, 1], [7, 6, 4]])
def test_streaming_data_gives_each_row_once(sizes):
    data = hf.load_files(sizes, streaming=True)
    model = torch.nn.Linear(1, 1)
    job = trainer_for(model, engines=4).job
    seen = [text for step in job.steps(data, batch_size=2) for b in step for text in b["text"]]
    assert sorted(seen) == sorted(hf.texts(17))


def test_a_shuffle_buffer_survives_a_change_of_hands():
    def texts(calls, steps):
        job = trainer_for(torch.nn.Linear(1, 1), engines=2).job
        loops = (job.steps(data, batch_size=1, max_steps=steps) for _ in range(calls))
        return [batch["text"][0] for loop in loops for step in loop for batch in step]

    data = hf.load_files([6, 7, 5, 6, 4, 4], streaming=True).shuffle(seed=0, buffer_size=4)
    assert texts(12, 1) == texts(1, 12) != hf.texts(24)


def test_unpadded_lists_get_advice():
    data = [hf.make_tokenizer()("w1 w2")] * 4
    with pytest.raises(ripstop.UsageError, match="collate_fn"):
        trainer_for(hf.gpt2()).fit(data, batch_size=2)


def test_take_and_skip_stay_apart_in_every_epoch():
    def rows(data, **options):
        job = trainer_for(torch.nn.Linear(1, 1), engines=2).job
        return sorted(
            t for s in job.steps(data, batch_size=2, **options) for b in s for t in b["text"]
        )

    whole = hf.load_files([6, 6, 6, 6], streaming=True)
    for data in (whole, whole.shuffle(seed=1, buffer_size=4)):
        for part in (data.take(5), data.skip(5)):
            assert rows(part, epochs=3) == sorted([row["text"] for row in part] * 3)


def test_a_pretrained_model_trains_with_dropout_inside_a_wrapper():
    model = hf.with_lora(hf.gpt2().eval())
    trainer_for(model).fit(hf.texts(2), batch_size=2, collate_fn=hf.padded)
    assert all(module.training for module in model.modules())


def test_torchs_own_loss_gets_the_logits():
    model = hf.classifier().eval()
    data = hf.load_files([4], streaming=False)
    own, torchs = (
        trainer_for(model, loss_fn=loss_fn).evaluate(data, batch_size=2)
        for loss_fn in (None, torch.nn.CrossEntropyLoss())
    )
    assert torchs == pytest.approx(own)
