"""`training_args`, checked and translated."""

import warnings
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

import torch

from ripstop.compat.fedbiomed.common import metrics
from ripstop.errors import UsageError, real_number, whole_number
from ripstop.federated.plan import Training, checked_dp_args

DEFAULTS_3: Mapping[str, Any] = {
    "epochs": 2,
    "lr": 1e-3,
    "batch_size": 48,
    "log_interval": 10,
    "batch_maxnum": 0,
    "dry_run": False,
    "use_gpu": None,
    "dp_args": None,
}
DEFAULTS_6: Mapping[str, Any] = {
    "optimizer_args": {},
    "loader_args": {},
    "epochs": None,
    "num_updates": None,
    "dry_run": False,
    "batch_maxnum": None,
    "test_ratio": 0.0,
    "test_batch_size": 0,
    "test_on_local_updates": False,
    "test_on_global_updates": False,
    "shuffle_testing_dataset": False,
    "test_metric": None,
    "test_metric_args": {},
    "log_interval": 10,
    "fedprox_mu": None,
    "use_gpu": None,
    "dp_args": None,
    "share_persistent_buffers": True,
    "random_seed": None,
}
_COUNTS = ("epochs", "num_updates", "batch_maxnum", "test_batch_size", "log_interval")
_MOVED = {"batch_size": "loader_args", "lr": "optimizer_args"}
_LOADER_ARGS = (
    "batch_size",
    "shuffle",
    "drop_last",
    "num_workers",
    "pin_memory",
    "prefetch_factor",
    "persistent_workers",
)


def refusal_of_loader_args(given: Mapping[str, Any]) -> str | None:
    """Nobody approves them, so they must not choose rows, as a sampler would. Nodes check too."""
    if other := given.keys() - _LOADER_ARGS:
        return f"loader_args cannot have {other.pop()!r}. Give it to the plan's DataManager"
    return None


def completed(given: Mapping[str, Any] | None, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """With the defaults, and as plain values."""
    given = dict(given or {})
    for name in given.keys() - defaults.keys():
        near = (
            [f"{_MOVED[name]}[{name!r}]"]
            if name in _MOVED
            else get_close_matches(str(name), defaults, 1)
        )
        advice = f"Did you mean {near[0]}?" if near else f"There are {', '.join(defaults)}."
        raise UsageError(f"training_args has an unknown argument, {name!r}. {advice}")
    args: dict[str, Any] = {
        n: dict(v) if isinstance(v, dict) else v for n, v in {**defaults, **given}.items()
    }
    for name, value in args.items():
        if name in _COUNTS and value is not None:
            args[name] = whole_number(name, value, least=0)
        elif isinstance(default := defaults[name], bool | dict) and not isinstance(
            value, type(default)
        ):
            raise UsageError(f"{name} must be a {type(default).__name__}, but is {value!r}.")
    if args.get("shuffle_testing_dataset"):
        raise UsageError(
            "Ripstop holds the same samples out in every round, so that they never "
            "train. Leave out shuffle_testing_dataset."
        )
    if refusal := refusal_of_loader_args(args.get("loader_args", {})):
        raise UsageError(f"{refusal}.")
    if "test_ratio" in args:
        args["test_ratio"] = real_number("test_ratio", args["test_ratio"], 0, 1)
        args["test_metric"] = metrics.checked(args["test_metric"], args["test_metric_args"])
    if args.get("fedprox_mu") is not None:
        args["fedprox_mu"] = real_number("fedprox_mu", args["fedprox_mu"], 0)
    args["dp_args"] = checked_dp_args(args["dp_args"])
    return args


def training_for(args: Mapping[str, Any], model_args: Mapping[str, Any]) -> Training:
    """The plan's own loader has the batch size, where `args` have none."""
    amount: dict[str, Any] = {"epochs": args["epochs"], "max_batches": args["batch_maxnum"] or None}
    if args.get("num_updates") is not None:
        if args["epochs"] is not None or args["batch_maxnum"]:
            warnings.warn("num_updates takes the place of epochs and batch_maxnum.", stacklevel=2)
        amount = {"steps": args["num_updates"]}
    elif args["epochs"] is None:
        raise UsageError("training_args needs epochs or num_updates.")
    ratio = args.get("test_ratio", 0)
    before, after = (args.get(f"test_on_{w}_updates", False) for w in ("global", "local"))
    if (before or after) and not ratio:
        warnings.warn("test_ratio is 0, so the nodes have nothing to test on.", stacklevel=2)
    return Training(
        **({"steps": 1} if args["dry_run"] else amount),
        batch_size=args.get("batch_size", 1),
        held_out=ratio,
        evaluate_before=bool(before and ratio),
        evaluate_after=bool(after and ratio),
        use_gpu=model_args.get("use_gpu", False) if args["use_gpu"] is None else args["use_gpu"],
        share_buffers=args.get("share_persistent_buffers", True),
        log_every=args["log_interval"] or 0,
        dp_args=args["dp_args"],
    )


def drawn_seed() -> int:
    """Without a `random_seed`, experiments differ unless the script has seeded torch."""
    return int(torch.randint(2**62, (), device="cpu"))
