"""Horovod's elastic training, for any framework: `run`, and the states that it carries."""

import copy
import functools
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from ripstop import _core
from ripstop.compat.horovod.common import arrays, basics, runtime
from ripstop.compat.horovod.common.exceptions import HorovodInternalError, HostsUpdatedInterrupt
from ripstop.compat.horovod.common.objects import allgather_object, broadcast_object
from ripstop.compat.horovod.common.operations import Kind, synchronize
from ripstop.errors import UsageError
from ripstop.launch.rendezvous import elastic_link

__all__ = ["ObjectState", "State", "run"]

_MOST_FUTILE_RESETS = 3
"""If the same workers meet again, no worker was lost: the error is most likely the script's."""
_MOST_INITS = 10
_ALARM_POLL_S = 0.25


class State:
    """What survives a change of workers. A subclass says how to save, restore and share it."""

    def __init__(self, bcast_object: Any = None, get_rank: Any = None) -> None:
        self._broadcast = bcast_object or broadcast_object
        self._rank = get_rank or basics.rank
        self._reset_callbacks: list[Callable[[], object]] = []

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """They run after each change, when `rank()` and `size()` are the new ones."""
        self._reset_callbacks += callbacks

    def on_reset(self) -> None:
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        """Makes this the state to go back to after a failure, and checks for new workers."""
        self.save()
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """Raises HostsUpdatedInterrupt, on all ranks at once, if workers want to come or go."""
        if (link := elastic_link()) is None:
            return
        news = [np.array([link.roster_changed()], np.int32)]
        handle = arrays.submit(Kind.ALLREDUCE, news, "check_host_updates", blocking=True)
        if synchronize(handle)[0].any():
            raise HostsUpdatedInterrupt(skip_sync=False)

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def sync(self) -> None:
        """Gives every rank the state of rank 0."""
        raise NotImplementedError

    def reset(self) -> None:
        """Runs after each change, before the callbacks."""


class ObjectState(State):
    """Each keyword becomes an attribute that is carried. One with a `state_dict` stays the same
    object; any other is copied."""

    def __init__(self, bcast_object: Any = None, get_rank: Any = None, **values: Any) -> None:
        super().__init__(bcast_object, get_rank)
        for name, value in values.items():
            if name in dir(ObjectState):
                raise UsageError(
                    f"{name!r} is a method of the state. Give that value another name."
                )
            setattr(self, name, value)
        self._saved = dict.fromkeys(values)
        ObjectState.save(self)

    def save(self) -> None:
        self._saved = {name: copy.deepcopy(self._content(name)) for name in self._saved}

    def restore(self) -> None:
        for name, content in self._saved.items():
            self._load(name, copy.deepcopy(content))

    def sync(self) -> None:
        self._sync_values(list(self._saved))
        self.save()

    def _sync_values(self, names: list[str]) -> None:
        contents = self._broadcast({name: self._content(name) for name in names})
        for name, content in contents.items():
            if self._rank() != 0 or _is_stateful(getattr(self, name)):
                self._load(name, content)

    def _content(self, name: str) -> Any:
        value = getattr(self, name)
        return value.state_dict() if _is_stateful(value) else value

    def _load(self, name: str, content: Any) -> None:
        if _is_stateful(value := getattr(self, name)):
            value.load_state_dict(content)
        else:
            setattr(self, name, content)


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


_State = TypeVar("_State", bound=State)
_Rest = ParamSpec("_Rest")
_Result = TypeVar("_Result")


def run(
    func: Callable[Concatenate[_State, _Rest], _Result],
) -> Callable[Concatenate[_State, _Rest], _Result]:
    """Decorates `train(state, ...)`, which is then called again after each change of workers.

    A lost worker takes the others back to their last commit. Other changes lose nothing.
    """

    @functools.wraps(func)
    def train(state: _State, /, *args: _Rest.args, **kwargs: _Rest.kwargs) -> _Result:
        if not isinstance(state, State):
            raise UsageError(f"the first argument must be an elastic State, but is {state!r}.")
        if (link := elastic_link()) is not None:
            _watch_for_alarms(link)
        workers: list[object] = []
        futile_resets = 0
        is_reset = False
        while True:
            try:
                if is_reset:
                    state.on_reset()
                present = allgather_object((socket.gethostname(), os.getpid()), "the workers")
                futile_resets = futile_resets if present == workers else 0
                workers = present
                state.sync()
                if link is not None:
                    link.report_synced()
                return func(state, *args, **kwargs)
            except HorovodInternalError:
                if futile_resets == _MOST_FUTILE_RESETS:
                    raise
                futile_resets += 1
                state.restore()
            except HostsUpdatedInterrupt:
                futile_resets = 0
            basics.shutdown()
            _init(attempts=1 if link is None else _MOST_INITS)
            is_reset = True

    return train


def _init(attempts: int) -> None:
    """Another worker may be lost while the survivors meet."""
    for left in reversed(range(attempts)):
        try:
            return basics.init()
        except HorovodInternalError:
            if not left:
                raise


@functools.cache
def _watch_for_alarms(link: _core.Guest) -> None:
    """A host that vanishes closes no connection, so only the supervisor can tell."""

    def watch() -> None:
        while True:
            time.sleep(_ALARM_POLL_S)
            active = runtime.active
            if (reason := link.alarm()) and runtime.active is active:
                runtime.abort(reason)

    threading.Thread(target=watch, name="ripstop-alarms", daemon=True).start()
