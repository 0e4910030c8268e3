"""Workloads with transformers, peft and datasets, all tiny and made on the spot."""

import json
import os
import random
from pathlib import Path

import datasets
import peft
import tokenizers
import transformers

from workloads import trainer_for

WORDS = [f"w{number}" for number in range(30)]


def texts(count=64):
    draw = random.Random(1)
    return [" ".join(draw.choices(WORDS, k=draw.randint(1, 9))) for _ in range(count)]


def make_tokenizer():
    vocabulary = {word: number for number, word in enumerate(["[PAD]", *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="[PAD]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]")


def padded(samples, tokenizer=make_tokenizer()):  # noqa: B008
    return tokenizer(list(samples), padding=True, return_tensors="pt")


def gpt2(dropout=0.1, width=16):
    sizes = {"vocab_size": 31, "n_positions": 16, "n_embd": width, "n_layer": 1, "n_head": 2}
    drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    config = transformers.GPT2Config(**sizes, **drops, bos_token_id=1, eos_token_id=1)
    return transformers.GPT2LMHeadModel(config)


def with_lora(model):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True, lora_dropout=0.1)
    return peft.get_peft_model(model, config)


def load_files(sizes, *, streaming):
    """From JSON lines in a folder of this process's own."""
    folder = Path(f"data-{os.getpid()}")
    folder.mkdir(exist_ok=True)
    rows = iter({"text": text, "label": len(text) % 2} for text in texts(sum(sizes)))
    files = [folder / f"{number}-{streaming}.jsonl" for number in range(len(sizes))]
    for file, size in zip(files, sizes, strict=True):
        file.write_text("".join(json.dumps(next(rows)) + "\n" for _ in range(size)))
    options = {"split": "train", "streaming": streaming, "cache_dir": str(folder)}
    data = datasets.load_dataset("json", data_files=list(map(str, files)), **options)
    tokenizer = make_tokenizer()
    return data.map(
        lambda b: tokenizer(b["text"], padding="max_length", max_length=9), batched=True
    )


def causal_with_tied_weights(watch):
    model = gpt2()
    trainer = trainer_for(model, watch, loss_fn=None)
    return model, trainer.fit(texts(), texts(11), batch_size=4, epochs=3, collate_fn=padded)


def lora(watch):
    model = with_lora(gpt2())
    trainer = trainer_for(model, watch, loss_fn=None)
    return model, trainer.fit(texts(), texts(11), batch_size=4, epochs=3, collate_fn=padded)


def classifier():
    sizes = {"vocab_size": 31, "dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2}
    return transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes))


def map_style_data(watch):
    model = classifier()
    data = load_files([64], streaming=False)
    return model, trainer_for(model, watch, loss_fn=None).fit(data, data, batch_size=4, epochs=3)


def streaming_data(watch):
    model = gpt2()
    data = load_files([9, 28, 3, 17], streaming=True)
    return model, trainer_for(model, watch, loss_fn=None).fit(data, batch_size=4, max_steps=12)
