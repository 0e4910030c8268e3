"""The names that the docs' code takes for granted. Each function gives those of a page."""

import json
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from torch.optim import AdamW
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, WeightedRandomSampler

import ripstop

FEATURES, CLASSES = 4, 6


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(FEATURES, 8), nn.ReLU(), nn.Linear(8, CLASSES))


class NetWithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = Net()

    def forward(self, inputs, labels):
        return SimpleNamespace(loss=F.cross_entropy(self.layers(inputs), labels))


def points(count):
    return TensorDataset(torch.randn(count, FEATURES), torch.arange(count) % CLASSES)


def build():
    return Net(), points(96), points(24)


def common():
    ripstop.seed(0)
    model, train_set, val_set = build()
    optimizer = AdamW(model.parameters())
    return {
        "ripstop": ripstop,
        "torch": torch,
        "nn": nn,
        "F": F,
        "model": model,
        "optimizer": optimizer,
        "scheduler": StepLR(optimizer, 1000),
        "train_set": train_set,
        "val_set": val_set,
    }


def guide():
    logged, saved = [], []
    return common() | {
        "AdamW": AdamW,
        "DataLoader": DataLoader,
        "DistributedDataParallel": DistributedDataParallel,
        "DistributedSampler": DistributedSampler,
        "Net": Net,
        "StepLR": StepLR,
        "build": build,
        "clip_grad_norm_": clip_grad_norm_,
        "data": points(40),
        "dist": dist,
        "load_checkpoint_if_any": lambda: 0,
        "logged": logged,
        "loss_fn": F.cross_entropy,
        "save_checkpoint": saved.append,
        "saved": saved,
        "tracker": SimpleNamespace(log=lambda values, step: logged.append(step)),
    }


def data():
    names = common()
    for engine in range(8):
        Path(f"part-{engine}.txt").write_text("".join(f"{n}\n" for n in range(20 + engine)))
    return names | {
        "WeightedRandomSampler": WeightedRandomSampler,
        "encode": lambda line: (torch.full([FEATURES], int(line) / 10), int(line) % CLASSES),
        "trainer": ripstop.Trainer(names["model"], names["optimizer"], F.cross_entropy),
        "weights": torch.rand(len(names["train_set"])),
    }


def hugging_face_data():
    import datasets
    import hugging_face
    import transformers

    ripstop.seed(0)
    model, tokenizer = hugging_face.gpt2(), hugging_face.make_tokenizer()
    lines = (json.dumps({"text": text}) + "\n" for text in hugging_face.texts())
    Path("texts.jsonl").write_text("".join(lines))
    pad = transformers.DataCollatorWithPadding(tokenizer)
    return {
        "collator": lambda rows: pad([{"input_ids": row["input_ids"]} for row in rows]),
        "datasets": datasets,
        "files": ["texts.jsonl"],
        "tokenize": lambda row: tokenizer(row["text"]),
        "trainer": ripstop.Trainer(model, AdamW(model.parameters())),
    }


def hugging_face_model():
    import hugging_face
    import peft
    import transformers

    names = common()
    hugging_face.gpt2().save_pretrained("distilbert/distilgpt2")  # A folder wins over the Hub.
    return names | {
        "AutoModelForCausalLM": transformers.AutoModelForCausalLM,
        "peft": peft,
        "texts": hugging_face.texts(),
        "tokenizer": hugging_face.make_tokenizer(),
    }


def models():
    names = common()
    generator, critic = nn.Linear(FEATURES, FEATURES), nn.Linear(FEATURES, 1)

    def fake_score(real):
        return critic(generator(torch.randn_like(real))).mean()

    return names | {
        "critic": critic,
        "critic_loss": lambda real: fake_score(real) - critic(real).mean(),
        "critic_optimizer": AdamW(critic.parameters()),
        "generator": generator,
        "generator_loss": lambda real: -fake_score(real),
        "generator_optimizer": AdamW(generator.parameters()),
        "images": torch.randn(80, FEATURES),
    }


def stages():
    names, model = common(), NetWithLoss()
    for name in ("train_set", "val_set"):
        names[name] = [{"inputs": x, "labels": y} for x, y in names[name]]
    return names | {"model": model, "optimizer": AdamW(model.parameters())}


def pretrained():
    import transformers

    names = common()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.RobertaConfig(vocab_size=31, num_hidden_layers=2, **sizes)
    transformers.RobertaForMaskedLM(config).save_pretrained("roberta-base")
    return names | {
        "AutoModelForSequenceClassification": transformers.AutoModelForSequenceClassification,
        "config": config,
    }
