"""The exceptions and warnings that paraminit raises."""


class NotMaterializedError(RuntimeError):
    """Something needed the values of a model that is still lazy."""


class NoEffectWarning(UserWarning):
    """A call matched nothing, and left the model as it was."""


class WeightsError(RuntimeError):
    """A checkpoint is damaged, or does not fit the model."""


class RankMismatchError(RuntimeError):
    """Ranks that share a model would have given it different values."""


class ConfigError(ValueError):
    """A config has a bad key or value, or does not fit the model or the job."""
