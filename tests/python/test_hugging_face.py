"""transformers, peft and datasets against plain PyTorch, in one process."""

import copy

import hugging_face as hf
import pytest
import torch
from safetensors.torch import load_file

import ripstop
from harness import assert_same_bits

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


def test_a_shuffle_buffer_is_refused_before_training():
    model = hf.gpt2()
    before = copy.deepcopy(model.state_dict())
    data = hf.load_files([40], streaming=True).shuffle(seed=0, buffer_size=8)
    with pytest.raises(ripstop.UsageError, match="shuffle buffer"):
        trainer_for(model, engines=2).fit(data, batch_size=2)
    assert_same_bits(model.state_dict(), before)


def test_unpadded_lists_get_advice():
    data = [hf.make_tokenizer()("w1 w2")] * 4
    with pytest.raises(ripstop.UsageError, match="collate_fn"):
        trainer_for(hf.gpt2()).fit(data, batch_size=2)
