"""The C++ core. include/ripstop/ documents it."""

import enum
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ripstop.device_sums import DeviceSums
from ripstop.gradients import RawGradient
from ripstop.state import CarriedState
from ripstop.tensors import RawSnapshot, RawTensor
from ripstop.transport import Transport

MAX_WORKERS: int
NO_LIMIT: int

class OutcomeKind(enum.Enum):
    FINISHED = 0
    STOPPED = 1
    FAILED = 2

class FaultKind(enum.Enum):
    EXCEPTION = 0
    MISMATCH = 1
    EXIT = 2

class GradientForm(enum.Enum):
    ABSENT = 0
    DENSE = 1
    SPARSE = 2

class Outcome:
    kind: OutcomeKind
    message: str

class Lease: ...

class Party:
    number: int
    rank: int
    size: int
    address: str
    holdings: list[tuple[int, int, int]]
    def post(self, name: str, value: bytes, /) -> None: ...
    def collect(self) -> list[tuple[str, bytes]]: ...
    def disbanded(self) -> bool: ...
    def blame(self, rank: int, /) -> None: ...

class Worker:
    slot: int
    networked: bool
    scratch: str
    seed: int
    calls: int
    is_monitor: bool
    threads: int | None
    can_save_on_fault: bool
    @staticmethod
    def from_agent() -> Worker | None: ...
    @staticmethod
    def standalone(settings: RunSettings, on_event: Callable[[bytes, bool], None], /) -> Worker: ...
    def set_environment(self, fields: Sequence[tuple[str, str]], /) -> None: ...
    def set_transport(self, transport: Transport, /) -> None: ...
    def threads_for(self, engines: int, /) -> int: ...
    def want_monitor(self) -> None: ...
    def is_leader(self) -> bool: ...
    def leave_on(self, signal: int, /) -> None: ...
    def request_stop(self, cause: str, /) -> None: ...
    def export_tensors(self, name: str, snapshot: RawSnapshot, /) -> None: ...
    def export_file(self, path: str, content: str, /) -> None: ...
    def settle(self) -> None: ...
    def finish(self) -> Outcome | None: ...
    def fail(
        self, kind: FaultKind, summary: str, details: str, last_good: RawSnapshot | None
    ) -> Outcome | None: ...

class DataOptions:
    def __init__(
        self, samples: int, batch_size: int, fingerprint: Sequence[str], streamed: bool
    ) -> None: ...

class Draw:
    samples: list[int]
    ends: list[int]
    def __init__(self, samples: Sequence[int], ends: Sequence[int], /) -> None: ...

class StepsOptions:
    def __init__(
        self,
        data: DataOptions,
        epochs: int,
        shuffle: bool,
        drop_last: bool,
        max_steps: int,
        continues_stream: bool,
        engines: Callable[[int], int] | None,
        draw: Callable[[int, int], Draw] | None,
    ) -> None: ...

class ShardPlace:
    shard: int
    shards: int
    position: str

class ShardProgress:
    def __init__(self, position: str, samples: int, ended: bool, /) -> None: ...

class Place:
    step: int
    epoch: int
    step_in_epoch: int
    shards: str
    def __init__(self, step: int, epoch: int, step_in_epoch: int, shards: str, /) -> None: ...

class Schedule(enum.Enum):
    ONE_FORWARD_ONE_BACKWARD = ...
    GPIPE = ...
    SERIAL = ...

class Balance(enum.Enum):
    TIME = ...
    MEMORY = ...

class PipelineOptions:
    def __init__(self, stages: int = 1, schedule: Schedule = ...) -> None: ...

class Layer:
    def __init__(
        self,
        name: str,
        can_begin_stage: bool,
        time_s: float,
        parameters: int,
        trained_bytes: int,
        fixed_bytes: int,
        activation_bytes: int,
    ) -> None: ...

class PartitionGoal:
    def __init__(
        self,
        stages: int,
        engines: int,
        schedule: Schedule,
        recompute: bool,
        balance: Balance,
        capacity_bytes: int | None,
    ) -> None: ...

class Split:
    layout: str

class Assignment:
    stage: int
    split: Split

class Task:
    backward: bool
    first: bool
    batch: MicroBatch
    received: RawSnapshot

def steady_cuts(cuts: Sequence[int], tied: Sequence[Sequence[int]], /) -> list[int]: ...
def partition(layers: Sequence[Layer], goal: PartitionGoal, /) -> list[int]: ...
def split_of(
    layers: Sequence[Layer], firsts: Sequence[int], goal: PartitionGoal, layout: str, /
) -> Split: ...
def map_safetensors(path: Path, /) -> tuple[list[RawTensor], Lease]: ...

class JobOptions:
    def __init__(
        self,
        engines: int,
        seed: int,
        checkpoint_every: int,
        place: Place,
        device: str,
        exact: bool,
        pipeline: PipelineOptions,
    ) -> None: ...

class Step:
    index: int
    epoch: int
    workers: int
    on_devices: bool
    begins_epoch: bool
    ends_epoch: bool
    is_last: bool
    before_seed: int
    update_seed: int

class MicroBatch:
    engine: int
    samples: list[int]
    load_seed: int
    compute_seed: int
    epoch: int
    step_in_epoch: int
    shard: ShardPlace | None

class UpdateMethod(enum.Enum):
    SGD = 0
    ADAM = 1
    ADAMW = 2

class UpdateRule:
    moments: int
    def __init__(
        self,
        method: UpdateMethod,
        *,
        lr: float,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        beta2: float = 0.0,
        eps: float = 0.0,
        dampening: float = 0.0,
        nesterov: bool = False,
        maximize: bool = False,
    ) -> None: ...

def update_in_place(
    rule: UpdateRule,
    *,
    steps: int,
    scale: float,
    gradient: int,
    weights: int,
    first: int,
    second: int,
    count: int,
) -> None: ...
def next_loss_scale(
    scale: float,
    clean_steps: int,
    overflowed: bool,
    factor: float,
    window: float,
    least: float,
    most: float,
) -> tuple[float, int]: ...

class Turns:
    ranks: int
    batch_size: int
    is_ragged: bool
    short_step: int | None
    def __init__(self, samples: int, ranks: int, batch_size: int, /) -> None: ...
    def taken(self, steps: int, /) -> int: ...

class LambRule:
    def __init__(
        self,
        *,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        decoupled: bool,
        averaged: bool,
        bias_correction: bool,
        layerwise: bool,
    ) -> None: ...

def lamb_in_place(
    rule: LambRule,
    *,
    step: int,
    scale: float,
    gradient: int,
    weights: int,
    first: int,
    second: int,
    count: int,
) -> None: ...

class Job:
    def __init__(self, worker: Worker, state: CarriedState, options: JobOptions, /) -> None: ...
    def begin_steps(self, options: StepsOptions, /) -> None: ...
    def next_step(self) -> Step | None: ...
    def step(self) -> Step: ...
    def leave_steps(self) -> None: ...
    def stop(self) -> None: ...
    def set_result(self, result: str, /) -> None: ...
    def result(self) -> str: ...
    def after_seed(self) -> int: ...
    def step_index(self) -> int: ...
    def place(self) -> Place: ...
    def log_evaluation(self, metrics: Sequence[tuple[str, float, float]], /) -> None: ...
    def begin_gradient(
        self, parameters: Sequence[tuple[str, int, int]], sums: DeviceSums | None, fused: bool
    ) -> None: ...
    def begin_evaluation(self, data: DataOptions, gather: bool, /) -> None: ...
    def next_batch(self) -> MicroBatch | None: ...
    def submit(
        self,
        weight: float,
        gradients: Sequence[RawGradient],
        metrics: Sequence[tuple[str, float, float]],
        tensors: Sequence[RawTensor],
        shard: ShardProgress | None,
        loading_s: float,
    ) -> None: ...
    def next_task(self) -> Task | None: ...
    def hand_on(self, output: RawSnapshot, /) -> None: ...
    def confer(self, messages: Sequence[RawSnapshot], /) -> list[RawSnapshot]: ...
    def submit_early(self, weight: float, parameter: int, address: int, /) -> None: ...
    def withdraw(self) -> None: ...
    def has_spare_core(self) -> bool: ...
    def update_is_shared(self) -> bool: ...
    def update(
        self,
        updates: Sequence[tuple[UpdateRule, int, int, int, int, int, int]],
        clip_norm: float | None,
        loss_scale: float | None,
    ) -> tuple[list[bool], bool]: ...
    def moment(self, parameter: int, index: int, /) -> int: ...
    def log_update_path(self, hindrance: str, /) -> None: ...
    def upcoming(self, count: int, /) -> list[MicroBatch]: ...
    def metrics(self) -> list[tuple[str, float, float]]: ...
    def tensors(self) -> list[RawTensor]: ...
    def gradient_weight(self) -> float: ...
    def gradient_form(self, parameter: int, /) -> GradientForm: ...
    def gradient_rows(self, parameter: int, /) -> list[int]: ...
    def read_gradient(self, parameter: int, address: int, /) -> None: ...

class Rules:
    evict_after: timedelta | None
    step_timeout: timedelta | None
    checkpoint_interval: timedelta
    min_workers: int

class NetworkSettings:
    listen: str
    join: str
    interface: str
    token: str
    name: str
    join_timeout: timedelta
    hosts: int

class RunSettings:
    directory: Path
    workers: int
    seed: int | None
    threads: int | None
    rules: Rules
    network: NetworkSettings
    keep_checkpoints: int

class Monitors(Protocol):
    def on_train_begin(self) -> None: ...
    def on_step(self, line: bytes, /) -> None: ...
    def on_eval(self, line: bytes, /) -> None: ...
    def on_train_end(self) -> None: ...
    def state(self) -> str: ...
    @property
    def on_save(self) -> Callable[[Path], None]: ...

class Follower:
    def __init__(self, directory: Path, call: int, /) -> None: ...
    def load(self) -> str | None: ...
    def save(self, monitors: Monitors, /) -> None: ...
    def poll(self, monitors: Monitors, /) -> None: ...
    def finish(self, monitors: Monitors, steps_done: int, /) -> None: ...
    def recorded_end(self) -> int | None: ...
    @property
    def job_ended(self) -> bool: ...

class TensorBoardLog:
    def __init__(self, directory: Path, /) -> None: ...
    def take(self, line: bytes, /) -> bytes: ...

class ReduceOp(enum.Enum):
    SUM = 0
    AVG = 1
    PRODUCT = 2
    MIN = 3
    MAX = 4
    BAND = 5
    BOR = 6
    BXOR = 7

_Piece = tuple[int, int]

class Doorway:
    @property
    def address(self) -> str: ...

class Delivery: ...

class Group:
    def __init__(
        self, doorway: Doorway, members: Sequence[tuple[str, int]], rank: int, timeout_s: float, /
    ) -> None: ...
    def all_reduce(
        self, call: str, timeout_s: float, data: _Piece, dtype: str, op: ReduceOp, /
    ) -> None: ...
    def reduce_scatter(
        self,
        call: str,
        timeout_s: float,
        inputs: Sequence[_Piece],
        output: _Piece,
        dtype: str,
        op: ReduceOp,
        /,
    ) -> None: ...
    def all_to_all(
        self, call: str, timeout_s: float, inputs: Sequence[_Piece], outputs: Sequence[_Piece], /
    ) -> None: ...
    def send(self, peer: int, tag: int, data: _Piece, timeout_s: float, /) -> None: ...
    def post_receive(self, source: int | None, tag: int, /) -> Delivery: ...
    def settled(self, delivery: Delivery, /) -> bool: ...
    def receive(self, delivery: Delivery, data: _Piece, timeout_s: float, /) -> int: ...
    def abort(self, reason: str, /) -> None: ...
    def close(self) -> None: ...

class Kind(enum.Enum):
    ALLREDUCE = 0
    ALLGATHER = 1
    BROADCAST = 2
    ALLTOALL = 3
    REDUCESCATTER = 4
    BARRIER = 5
    JOIN = 6

class Reduction(enum.IntEnum):
    Average = 0
    Sum = 1
    Adasum = 2
    Min = 3
    Max = 4
    Product = 5

class Entrance:
    def __init__(
        self,
        rank: int,
        host: str,
        ip: str | None,
        fusion_bytes: int | None,
        cache_slots: int | None,
        /,
    ) -> None: ...
    @property
    def card(self) -> bytes: ...

class Timeline:
    def start(self, path: Path, mark_rounds: bool, /) -> None: ...
    def stop(self) -> None: ...

class Operation:
    @property
    def done(self) -> bool: ...
    @property
    def received(self) -> list[int]: ...
    @property
    def last_rank(self) -> int: ...
    def results(self) -> list[tuple[NDArray[np.uint8], list[int]]]: ...

class _Wire(Protocol):
    def begin(self, inputs: list[_Piece], outputs: list[_Piece], /) -> None: ...
    def finish(self, patience_s: float, /) -> int | None: ...

class ProcessSet:
    def __init__(
        self,
        entrance: Entrance,
        cards: Sequence[bytes],
        wire: _Wire | None,
        stall_report_s: float | None,
        stall_timeout_s: float | None,
        timeline: Timeline,
        /,
    ) -> None: ...
    def submit(
        self,
        kind: Kind,
        name: str,
        operands: Sequence[tuple[str, Sequence[int], int, int]],
        reduction: Reduction,
        prescale: float,
        postscale: float,
        root: int,
        splits: Sequence[int],
        awaited: bool,
        /,
    ) -> Operation: ...
    def poll(self, operation: Operation, /) -> bool: ...
    def wait(self, operation: Operation, /) -> None: ...
    def abort(self, reason: str, /) -> None: ...
    def close(self) -> None: ...

class Venue:
    def __init__(self, endpoint: str, token: str, /) -> None: ...
    @property
    def port(self) -> int: ...

class Guest:
    def __init__(self, endpoint: str, token: str, /) -> None: ...
    def meet(
        self, id: int, size: int, host: str, timeout: timedelta, /
    ) -> tuple[int, int, int, int, int, int, str]: ...
    def set(self, key: str, value: bytes, /) -> None: ...
    def get(self, key: str, timeout: timedelta, /) -> bytes: ...
    def report_synced(self) -> None: ...
    def roster_changed(self) -> bool: ...
    def alarm(self) -> str: ...

class Policy:
    start_timeout: timedelta
    shutdown_grace: timedelta
    evict_after: timedelta
    verbose: bool
    min_hosts: int
    max_hosts: int
    max_restarts: int
    elastic: bool
    discovers: bool
    first_workers: int
    min_workers: int
    max_workers: int
    elastic_timeout: timedelta
    reset_limit: int | None

class CrewSettings:
    tags: bool
    timestamps: bool
    logs: Path
    def set_command(self, command: Sequence[str], /) -> None: ...

class NodeSettings:
    crew: CrewSettings
    name: str
    slots: int
    index: int | None
    master_port: int
    master_address: str
    relays: bool

class LaunchSettings:
    policy: Policy
    listen: str
    join: str
    token: str
    node: NodeSettings | None

class ForeignRank:
    rank: int
    size: int
    host: str
    one_host: bool
    job: bytes | None

MAX_SLOTS: int

def started_by_srun() -> bool: ...
def find_foreign_rank() -> ForeignRank | None: ...
def parse_hosts(
    entries: Sequence[tuple[str, str]], default_slots: int, /
) -> list[tuple[str, int]]: ...
def run_launcher(
    settings: LaunchSettings, fleet: Callable[[int], dict[str, int] | str] | None, /
) -> int: ...
def keep_for_ever(value: object, /) -> None: ...
def interface_ip(interface: str, /) -> str: ...
def check_reduction(dtype: str, op: ReduceOp, /) -> None: ...
def reduce(inputs: Sequence[_Piece], output: _Piece, dtype: str, op: ReduceOp, /) -> None: ...
def steps_per_epoch(samples: int, batch_size: int, engines: int, drop_last: bool, /) -> int: ...
def restore_checkpoint(directory: Path, state: CarriedState, /) -> Place | None: ...
def restore_export(file: Path, state: CarriedState, /) -> None: ...
def return_freed_memory() -> None: ...
def keep_freed_memory() -> None: ...
def seed_after(job_seed: int, step: int, /) -> int: ...
def fingerprint_batches(samples: int, /) -> list[MicroBatch]: ...
def interface_of(ip: str, /) -> str: ...
def check_settings(settings: RunSettings, /) -> None: ...
def run_agent(
    settings: RunSettings,
    command: Sequence[str],
    forks: bool,
    on_event: Callable[[bytes, bool], None],
    on_output: Callable[[bytes, bool], None],
    /,
) -> tuple[Outcome, int]: ...
def exit_before_leak_checks(status: int, /) -> None: ...
def serve_forks(fork: Callable[[], int], /) -> int | None: ...
def new_run_folder(program: str, /) -> Path: ...
def describe_build() -> list[tuple[str, str]]: ...
def describe_machine() -> list[tuple[str, str]]: ...
def job_status(directory: Path, /) -> str: ...
def scale_job(directory: Path, workers: int, /) -> None: ...
def overrule_job(directory: Path, /) -> None: ...
def stop_job(directory: Path, /) -> None: ...
def read_report(directory: Path, /) -> bytes: ...
def write_atomically(path: Path, content: bytes, /) -> None: ...
