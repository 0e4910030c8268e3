"""Fine-tunes DistilGPT-2 on a text file of any size, and reports held-out perplexity.

    ripstop run -n 2 examples/finetune_gpt2.py book.txt --steps 100

The file is streamed. Its last part is held out, and each engine reads a stretch of the rest.
"""

import argparse
import codecs
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ripstop

HELD_OUT_SHARE = 0.05
MOST_HELD_OUT_BYTES = 50_000
CHUNK_BYTES = 4096


@dataclass
class Blocks:
    """Blocks of tokens from the bytes [offset, end) of a UTF-8 file. The last may be short."""

    path: Path
    tokenizer: Any
    size: int
    offset: int
    end: int
    tokens: tuple[int, ...] = ()  # Read, and not yet given.

    def __iter__(self) -> Iterator[dict[str, list[int]]]:
        while True:
            while len(self.tokens) < self.size and self.offset < self.end:
                self.tokens += tuple(self.tokenizer(self._read(), verbose=False)["input_ids"])
            block, self.tokens = self.tokens[: self.size], self.tokens[self.size :]
            if len(block) < 2:
                return
            yield {"input_ids": list(block)}

    def _read(self) -> str:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            chunk = file.read(min(CHUNK_BYTES, self.end - self.offset))
        if self.offset + len(chunk) < self.end and (space := chunk.rfind(b" ")) > 0:
            chunk = chunk[:space]  # The tokenizer joins a space to the word after it.
        self.offset += len(chunk)
        # A stretch may begin or end within a character.
        return chunk.decode("utf-8-sig", errors="ignore").replace("\r\n", "\n")

    def state_dict(self) -> dict[str, Any]:
        return {"offset": self.offset, "tokens": self.tokens}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.offset, self.tokens = state["offset"], state["tokens"]


def stream(path: Path, tokenizer: Any, size: int, begin: int, end: int) -> ripstop.Stream:
    def shard(engine: int, engines: int) -> Blocks:
        cuts = (begin + (end - begin) * part // engines for part in (engine, engine + 1))
        return Blocks(path, tokenizer, size, next(cuts), next(cuts))

    return ripstop.Stream(shard)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--engines", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=2, help="blocks per engine")
    parser.add_argument("--block-size", type=int, default=128, help="tokens per block")
    parser.add_argument("--lr", type=float, default=5e-5)
    options = parser.parse_args()
    if not options.text.is_file() or options.text.stat().st_size < 2000:
        parser.error(f"{options.text} must be a text file of at least 2,000 bytes")
    with options.text.open("rb") as file:
        if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            parser.error(f"{options.text} is UTF-16. Save it as UTF-8")
    return options


def main() -> None:
    options = parse_options()
    ripstop.seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(options.model)

    size = options.text.stat().st_size
    split = size - min(int(size * HELD_OUT_SHARE), MOST_HELD_OUT_BYTES)
    train_set = stream(options.text, tokenizer, options.block_size, 0, split)
    held_out = stream(options.text, tokenizer, options.block_size, split, size)
    loading: dict[str, Any] = {
        "batch_size": options.batch_size,
        "collate_fn": lambda blocks: tokenizer.pad(blocks, return_tensors="pt"),
    }

    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr, fused=True)
    trainer = ripstop.Trainer(model, optimizer, engines=options.engines, clip_norm=1.0)
    before = trainer.evaluate(held_out, **loading)
    trainer.fit(train_set, max_steps=options.steps, **loading)
    after = trainer.evaluate(held_out, **loading)
    if ripstop.is_leader():
        print(f"held-out perplexity before: {math.exp(before['loss']):.2f}")
        print(f"held-out perplexity after: {math.exp(after['loss']):.2f}")
        print(f"digest: {ripstop.digest(model)}")


if __name__ == "__main__":
    main()
