"""Small models to split, each with dropout, and their data."""

from collections import OrderedDict
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn import functional as F

import ripstop

VOCABULARY = 61


@dataclass
class Case:
    model: nn.Module
    samples: list
    loss_fn: object = None
    collate_fn: object = None
    options: dict = field(default_factory=dict)
    order: dict = field(default_factory=dict)
    optimizer: object = lambda parameters: torch.optim.AdamW(parameters, lr=2e-3)


def points(*shape):
    return [(torch.randn(shape), index % 3) for index in range(45)]


def sentences(*, labelled):
    rows = [{"input_ids": torch.randint(3, VOCABULARY, (4 + i % 9,))} for i in range(45)]
    return [row | {"labels": i % 2} for i, row in enumerate(rows)] if labelled else rows


def pad(rows):
    ids = nn.utils.rnn.pad_sequence([r["input_ids"] for r in rows], True, padding_value=1)
    batch = {"input_ids": ids, "attention_mask": (ids != 1).long()}
    if "labels" in rows[0]:
        batch["labels"] = torch.tensor([row["labels"] for row in rows])
    return batch


def sequential():
    layers = OrderedDict(flatten=nn.Flatten(), first=nn.Linear(12, 40))
    for i in range(3):
        layers[f"block{i}"] = nn.Sequential(
            nn.ReLU(inplace=True), nn.Dropout(0.2), nn.Linear(40, 40), nn.BatchNorm1d(40)
        )
    layers["head"] = nn.Linear(40, 3)
    # BatchNorm cannot train on one sample.
    return Case(nn.Sequential(layers), points(3, 4)[:44], F.cross_entropy)


def resnet():
    from torchvision.models.resnet import Bottleneck, ResNet

    model = ResNet(Bottleneck, [1, 2, 1, 1], num_classes=3, width_per_group=4)
    model.fc = nn.Sequential(nn.Dropout(0.2), model.fc)
    model.to(memory_format=torch.channels_last)
    return Case(model, points(3, 20, 20)[:44], F.cross_entropy)


def _transformer(kind, head, *, labelled, **config):
    import transformers

    config = getattr(transformers, f"{kind}Config")(
        vocab_size=VOCABULARY,
        hidden_size=32,
        num_hidden_layers=3,
        num_attention_heads=2,
        max_position_embeddings=20,
        pad_token_id=1,
        bos_token_id=0,
        eos_token_id=2,
        **config,
    )
    model = getattr(transformers, kind + head)(config)
    return Case(model, sentences(labelled=labelled), collate_fn=pad)


def roberta():
    return _transformer("Roberta", "ForSequenceClassification", labelled=True, intermediate_size=48)


def bert():
    return _transformer("Bert", "ForSequenceClassification", labelled=True, intermediate_size=48)


def llama():
    return _transformer(
        "Llama", "ForCausalLM", labelled=False, intermediate_size=48, attention_dropout=0.1
    )


def gpt2():
    return _transformer("GPT2", "LMHeadModel", labelled=False)


def lora():
    """With recomputation by transformers, from a stream."""
    import peft

    case = llama()
    case.model.gradient_checkpointing_enable()
    config = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])
    case.model = peft.get_peft_model(case.model, config)
    case.order = {"train_set": ripstop.Stream(lambda i, n: Shard(case.samples[: 45 - i][i::n]))}
    return case


@dataclass
class Shard:
    rows: list
    at: int = 0

    def __iter__(self):
        while self.at < len(self.rows):
            self.at += 1
            yield self.rows[self.at - 1]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Thaw(ripstop.Callback):
    def on_epoch_begin(self, trainer, epoch):
        trainer.model[0].weight.requires_grad_(epoch > 0)


def thawing():
    """Its tied weight is frozen until a callback frees it."""
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    return Case(model, points(3), F.cross_entropy, options={"callbacks": [Thaw()]})


def sampled():
    """Only batches of its sampler can be stacked, and that never repeats itself."""

    class Buckets:
        generator = torch.Generator().manual_seed(0)

        def __iter__(self):
            order = torch.randperm(22, generator=self.generator).tolist()
            return ([2 * i + 4, 2 * i + 6] if i % 2 else [2 * i + 5, 2 * i + 7] for i in order)

    case = residual()
    case.samples = [(torch.randn(3 + i % 2, 6), i % 3) for i in range(50)]
    case.order = {"batch_sampler": Buckets(), "batch_size": None, "eval_batch_size": 1}
    return case


class Residual(nn.Module):
    """Its own forward uses each block's input again."""

    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.randn(6))
        self.blocks = nn.ModuleList(nn.Linear(6, 6) for _ in range(4))
        self.unused = nn.Linear(2, 2)
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        x = x + self.offset
        for block in self.blocks:
            x = x + F.dropout(block(x).tanh(), 0.1, self.training)
        return self.head(x.transpose(1, 2).mean(2))


def residual():
    def optimizer(parameters):
        return torch.optim.Adagrad(parameters, lr=0.05)  # It has a state before its first step.

    return Case(Residual(), points(5, 6), F.cross_entropy, optimizer=optimizer)


def frozen():
    """Its first stage has nothing to train."""
    case = sequential()
    case.model[:3].requires_grad_(False)
    return case


def sparse():
    model = nn.Sequential(
        nn.EmbeddingBag(VOCABULARY, 8, sparse=True), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)
    )
    samples = [(torch.randint(VOCABULARY, (4,)), index % 3) for index in range(45)]
    return Case(model, samples, F.cross_entropy, optimizer=lambda p: torch.optim.SGD(p, lr=0.1))


def _variant(build, **options):
    def variant():
        case = build()
        case.options = options
        return case

    return variant


bf16 = _variant(sequential, precision="bf16")
fp16 = _variant(sequential, precision="fp16")
fp16_general = _variant(sequential, precision="fp16", fused=False)
