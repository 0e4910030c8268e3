"""Fine-tunes RoBERTa on labelled reviews, with the model split across two workers.

    ripstop run -n 2 --dir runs/sentiment examples/roberta_sentiment.py reviews.tsv
    ripstop report runs/sentiment

The model is built on the meta device, so each worker loads only its own stage. With -n 4 there are
two replicas of each. The best model ends up in the run folder's best.safetensors.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils.data import random_split

import ripstop
from reviews import read_reviews

VALIDATION_SHARE = 0.3
WARM_UP_SHARE = 0.1


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", type=Path, help="CSV or TSV, with a text and a label in each row")
    parser.add_argument("--model", default="FacebookAI/roberta-base", help="a name or a folder")
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--engines", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=4, help="reviews per engine")
    parser.add_argument("--max-length", type=int, default=256, help="tokens per review")
    parser.add_argument("--lr", type=float, default=2e-5)
    options = parser.parse_args()
    try:
        options.reviews = read_reviews(options.file)
    except (ValueError, OSError) as error:
        parser.exit(2, f"cannot read {options.file}: {error}.\n")
    return options


def main() -> None:
    options = parse_options()
    ripstop.seed(0)
    labels = sorted({label for _, label in options.reviews})
    train_set, val_set = random_split(options.reviews, [1 - VALIDATION_SHARE, VALIDATION_SHARE])
    if ripstop.is_leader():
        print(f"{len(train_set)} reviews to train on and {len(val_set)} to validate: {labels}")

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    config = transformers.AutoConfig.from_pretrained(options.model, num_labels=len(labels))
    with torch.device("meta"):
        model = transformers.AutoModelForSequenceClassification.from_config(config)
    weights = transformers.utils.cached_file(options.model, "model.safetensors")
    ripstop.load_weights(model, weights, new=["classifier"])

    def collate(reviews: list[tuple[str, str]]) -> dict[str, Any]:
        texts = [text for text, _ in reviews]
        tokens = tokenizer(
            texts, padding=True, truncation=True, max_length=options.max_length, return_tensors="pt"
        )
        return {**tokens, "labels": torch.tensor([labels.index(label) for _, label in reviews])}

    steps = options.epochs * ripstop.steps_per_epoch(
        train_set, batch_size=options.batch_size, engines=options.engines
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    trainer = ripstop.Trainer(
        model,
        optimizer,
        stages=options.stages,
        engines=options.engines,
        scheduler=transformers.get_linear_schedule_with_warmup(
            optimizer, int(WARM_UP_SHARE * steps), steps
        ),
        clip_norm=1.0,
        keep_best="accuracy",
    )
    trainer.fit(
        train_set, val_set, batch_size=options.batch_size, epochs=options.epochs, collate_fn=collate
    )
    if ripstop.is_leader() and (best := trainer.best):
        print(f"best validation accuracy: {best.value:.1%}, after epoch {best.epoch + 1}")
        print(f"digest: {ripstop.digest(model)}")


if __name__ == "__main__":
    main()
