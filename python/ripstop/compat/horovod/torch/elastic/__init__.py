"""`horovod.torch.elastic`. docs/launch.md describes it."""

from ripstop.compat.horovod.common.elastic import ObjectState, State, run
from ripstop.compat.horovod.torch.elastic.sampler import ElasticSampler
from ripstop.compat.horovod.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]
