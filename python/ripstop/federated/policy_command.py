"""`ripstop node policy`."""

import argparse
from typing import Any

from ripstop import runs
from ripstop.arguments import whole
from ripstop.federated import _core
from ripstop.federated.console import show_table

_SWITCHES = {
    "require_secagg": "send updates only into a secure sum",
    "require_dp": "train only with differential privacy, and tell no losses or metrics",
    "statistics": "tell losses, metrics and numbers of samples; without them it requires secagg",
}


def add_policy(parser: argparse.ArgumentParser) -> None:
    def rule(name: str, text: str, **options: Any) -> None:
        parser.add_argument(_flag(name), help=text, default=argparse.SUPPRESS, **options)

    for name, text in _SWITCHES.items():
        rule(name, text, action=argparse.BooleanOptionalAction)
    rule("budget", "for each data set, or none; it requires DP", type=_budget, metavar="EPSILON")
    rule("delta", "at which epsilon is reckoned", type=float)
    rule("min_samples", "on which a result must rest", type=whole(1, 10**12), metavar="N")
    rule("min_group", "nodes in a secure sum", type=whole(2, _core.MAX_SECURE_NODES), metavar="N")
    rule("peers", "the only keys to sum with, or any", type=_keys, metavar="KEY,KEY")


def policy(options: argparse.Namespace) -> None:
    site = _core.Site(_core.node_folder(runs.home(), options.name))
    if changes := {name: getattr(options, name) for name in site.policy() if name in options}:
        site.change_policy(changes)
    rules = site.policy()
    shown = {name: _shown(value) for name, value in rules.items()}
    if rules["budget"] is not None:
        shown["require_dp"] = "yes, since there is a budget"
    if not rules["statistics"]:
        shown["require_secagg"] = "yes, since it tells no statistics"
    show_table(["RULE", "VALUE"], ([_flag(name), text] for name, text in shown.items()))
    print()
    rows = (
        [data["name"], f"{data['epsilon']:.4g}", _shown(data["exposed"])]
        for data in site.spending()
    )
    show_table(["DATA", "EPSILON SPENT", "ALSO USED WITHOUT DP"], rows)
    print(f"\nThis node's key, for its peers: {_core.node_key(runs.home(), options.name)}")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ",".join(value) or "any"
    return "none" if value is None else f"{value:g}"


def _budget(text: str) -> float | None:
    try:
        return None if text == "none" else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number nor none") from None


def _keys(text: str) -> list[str]:
    return [] if text == "any" else text.replace(",", " ").split() or [text]
