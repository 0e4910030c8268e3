"""Fed-BioMed's names for Ripstop's exceptions."""

from ripstop.errors import RipstopError, UsageError
from ripstop.federated.results import RoundFailed

FedbiomedError = RipstopError
FedbiomedExperimentError = FedbiomedTrainingPlanError = FedbiomedAggregatorError = UsageError
FedbiomedStrategyError = RoundFailed
