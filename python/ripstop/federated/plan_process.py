"""The process that a node starts. It imports torch once, and forks a process for each plan."""

import gc
import json
import os
import sys
import traceback
from contextlib import suppress

from ripstop._core import keep_freed_memory, serve_forks
from ripstop.federated import _core


def main() -> None:
    options = json.loads(sys.argv[1])
    _preload()
    if serve_forks(os.fork) is not None:
        _serve(options.pop("threads"), options)
    os._exit(0)


def _preload() -> None:
    gc.disable()
    import torch._dynamo  # noqa: F401  (torch.optim would load it for every plan)

    import ripstop.federated.task  # noqa: F401

    with suppress(ImportError):
        import torchvision  # noqa: F401
    gc.freeze()
    gc.enable()


def _serve(threads: int | None, policy: dict[str, bool]) -> None:
    import torch

    from ripstop.federated import task
    from ripstop.federated.discretion import discreet
    from ripstop.federated.sources import Source

    keep_freed_memory()  # The next round builds the same model.
    channel, own_pid = _core.NodeChannel(), os.getpid()
    threads = threads or torch.get_num_threads()
    while (order := channel.receive()) is not None:
        torch.set_num_threads(threads)
        source = Source._of(order["data"])
        try:
            reply = task.carry_out(
                order,
                lambda plan: plan.load_data(source),  # noqa: B023
                task.GpuPolicy(**policy),
                channel.send,
            )
        except BaseException as error:
            if os.getpid() != own_pid:
                raise
            traceback.print_exc()
            reply = {"error": discreet(error, task.code_in(order).file_name)}
        for warning in reply.get("warnings", ()):
            print(f"warning: {warning}", file=sys.stderr)
        channel.send({"reply": reply})
        gc.collect()


if __name__ == "__main__":
    main()
