"""The values of `test_metric`."""

import enum
from collections.abc import Mapping
from typing import Any

from ripstop.compat.fedbiomed import scoring
from ripstop.errors import UsageError, one_of


class MetricTypes(enum.Enum):
    ACCURACY = 0
    F1_SCORE = 1
    PRECISION = 2
    RECALL = 3
    MEAN_SQUARE_ERROR = 4
    MEAN_ABSOLUTE_ERROR = 5
    EXPLAINED_VARIANCE = 6

    @staticmethod
    def get_all_metrics() -> list[str]:
        return list(MetricTypes.__members__)


def checked(metric: MetricTypes | str | None, options: Mapping[str, Any]) -> str | None:
    """Returns its name."""
    name = metric.name if isinstance(metric, MetricTypes) else metric
    one_of("test_metric", name, (None, *MetricTypes.get_all_metrics()))
    known = {"average", "pos_label"} if name in scoring.BY_CLASS else set()
    for option in options.keys() - known:
        raise UsageError(f"{name or 'ACCURACY'} takes no {option!r}. Write a testing_step instead.")
    one_of("average", options.get("average", "binary"), ("binary", "macro", "micro", "weighted"))
    return name
