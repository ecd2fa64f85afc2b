"""The errors that users see."""


class RequestError(ValueError):
    """An option or prompt cannot be honoured. Raised before any work."""


class CheckpointError(Exception):
    """The model's files are missing, unreachable, damaged, or not what they should be."""


class MissingWeightsError(CheckpointError):
    """The model's folder has no weight file for a component."""


class EngineError(RuntimeError):
    """The engine could not finish a request, or can no longer take any."""


class AllRanksError(EngineError):
    """Every rank finds this at the same point, so they stay in step."""
