"""The exceptions that Horovod scripts catch."""


class HorovodInternalError(RuntimeError):
    """The ranks disagree on an operation, or one of them is lost."""


class HostsUpdatedInterrupt(RuntimeError):
    """Workers of an elastic job have come or gone. With `skip_sync`, none needs the state."""

    def __init__(self, skip_sync: bool = False) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync
