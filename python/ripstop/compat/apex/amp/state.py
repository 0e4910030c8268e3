"""What the last `amp.initialize` set up. Apex's calls take no handle, so this is global."""

from dataclasses import dataclass, field

import torch.distributed as dist

from ripstop.compat.apex.amp.scaler import LossScaler
from ripstop.compat.apex.errors import ApexError


@dataclass
class AmpState:
    initialized: bool = False
    verbosity: int = 1
    loss_scalers: list[LossScaler] = field(default_factory=list)  # Empty if amp is disabled.
    casting_devices: set[str] = field(default_factory=set)  # The types of the O1 models' devices.

    def scalers_for(self, call: str) -> list[LossScaler]:
        if not self.initialized:
            raise ApexError(f"amp.{call} was called before amp.initialize. Call that first.")
        return self.loss_scalers

    def say(self, text: str) -> None:
        if self.verbosity and not (dist.is_initialized() and dist.get_rank()):
            print(text)


_amp_state = AmpState()  # Scripts read the scale as `amp._amp_state.loss_scalers[0].loss_scale()`.
