"""The conventions of Hugging Face's libraries, none of which is imported unless the script has."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from ripstop.errors import UsageError

IGNORED = -100


def _is(value: object, module: str, *classes: str) -> bool:
    library = sys.modules.get(module)
    return library is not None and isinstance(value, tuple(getattr(library, c) for c in classes))


def with_tensors(dataset: Any) -> Any:
    """Without a format, rows hold lists, which torch's default collation would transpose."""
    if _is(dataset, "datasets", "Dataset") and dataset.format["type"] is None:
        return dataset.with_format("torch", columns=dataset.format["columns"])
    if _is(dataset, "datasets", "IterableDataset") and dataset._formatting is None:
        return dataset.with_format("torch")
    return dataset


def shards_of(dataset: Any) -> Callable[[int, int], Any] | None:
    """For a streaming data set, the function that a `Stream` takes."""
    if _is(dataset, "datasets", "DatasetDict", "IterableDatasetDict"):
        raise UsageError(f"the data has the splits {list(dataset)}. Pass one of them.")
    if not _is(dataset, "datasets", "IterableDataset"):
        return None
    from datasets.distributed import split_dataset_by_node as split

    options = {}
    if is_cut(dataset):  # Split by files, each engine would take or skip rows of its own.
        if "strategy" not in inspect.signature(split).parameters:
            raise UsageError("a stream with take or skip needs a newer `datasets`. Upgrade it.")
        options["strategy"] = "examples"
    return lambda engine, engines: split(dataset, engine, engines, **options)


def _has_stage(dataset: Any, *prefixes: str) -> bool:
    stages = [dataset._ex_iterable] if _is(dataset, "datasets", "IterableDataset") else []
    for stage in stages:
        stages += getattr(stage, "ex_iterables", [])
        stages += [stage.ex_iterable] if hasattr(stage, "ex_iterable") else []
    return any(type(stage).__name__.startswith(prefixes) for stage in stages)


def is_cut(dataset: Any) -> bool:
    """By `take` or `skip`. Shuffling it anew would move rows across the cut."""
    return _has_stage(dataset, "Take", "Skip")


def has_shuffle_buffer(dataset: Any) -> bool:
    """The state_dict of a streaming data set leaves out what its shuffle buffer holds."""
    return _has_stage(dataset, "BufferShuffled")


def pretrained_in(model: nn.Module) -> Any:
    """The transformers model behind torch.compile, peft or a wrapper of the user's, if any."""
    if "transformers.modeling_utils" not in sys.modules:
        return None
    parts = model.modules()
    return next(
        (m for m in parts if _is(m, "transformers.modeling_utils", "PreTrainedModel")), None
    )


def is_causal(pretrained: Any) -> bool:
    """Whether its loss scores each position against the next one's label."""
    return bool(pretrained.can_generate()) and not getattr(
        pretrained.config, "is_encoder_decoder", False
    )


def inputs_of(batch: Mapping[str, Any], *, causal: bool) -> dict[str, Any]:
    """Drops columns of text, and finds the labels: under their usual names, or in the input."""
    inputs = {name: value for name, value in batch.items() if not _is_text(value)}
    if not isinstance(inputs.get("input_ids"), Tensor | None):
        raise UsageError(
            "the batch's input_ids are no tensor. Pad them in collate_fn, with "
            'tokenizer(texts, padding=True, return_tensors="pt") or a data collator.'
        )
    if "labels" in inputs:
        return inputs
    if causal and "input_ids" in inputs:
        mask = inputs.get("attention_mask")
        ids = inputs["input_ids"]
        inputs["labels"] = ids if mask is None else ids.masked_fill(mask == 0, IGNORED)
    elif "label" in inputs:
        inputs["labels"] = inputs.pop("label")
    return inputs


def _is_text(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)
