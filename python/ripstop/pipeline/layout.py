"""Where a model is cut. One worker decides it, and the others get it as text."""

import json
from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class Cut:
    block: str
    """The first of the stage after the cut."""
    inputs: list[str]
    """The paths of that block's arguments which come from the stage before."""


@dataclass(frozen=True)
class Layout:
    blocks: dict[str, list[int]]
    """The stages that can run each."""
    cuts: list[Cut]
    holders: dict[str, list[int]]
    """The stages that hold each parameter or buffer, by its name in the state. Unlisted: all."""

    def text(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def read(cls, text: str) -> "Layout":
        parts = json.loads(text)
        return cls(parts["blocks"], [Cut(**cut) for cut in parts["cuts"]], parts["holders"])

    def foreign_to(self, stage: int) -> frozenset[str]:
        return frozenset(name for name, stages in self.holders.items() if stage not in stages)
