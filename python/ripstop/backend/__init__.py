"""The torch.distributed back end "ripstop".

Every `import torch` runs this module, so it loads the rest only when a group is made.
"""

import warnings
from typing import Any


def register() -> None:
    """Makes `init_process_group("ripstop")` work. PyTorch calls this as it is imported."""
    try:
        import torch.distributed as dist

        if dist.is_available():
            dist.Backend.register_backend("ripstop", _create, extended_api=True, devices=["cpu"])
    except Exception as error:  # Else PyTorch could not be imported at all.
        warnings.warn(f"cannot register the back end 'ripstop': {error!r}", stacklevel=2)


def _create(settings: Any, options: object) -> Any:
    from ripstop.backend.group import RipstopGroup
    from ripstop.errors import UsageError

    if options is not None:
        raise UsageError("the back end 'ripstop' has no options. Leave out pg_options.")
    if getattr(settings, "enable_reconfigure", False):
        raise UsageError("a 'ripstop' group cannot be reconfigured. Leave out enable_reconfigure.")
    names = list(settings.global_ranks_in_group or range(settings.group_size))
    return RipstopGroup(settings.store, settings.group_rank, names, settings.timeout)
