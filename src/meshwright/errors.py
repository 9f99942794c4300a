"""Every error of ours is a `MeshwrightError`, and also the built-in type that fits."""


class MeshwrightError(Exception):
    """The base of all our errors."""


class LayoutError(MeshwrightError, ValueError):
    """A mesh or a placement does not fit the tensor or the job."""


class ArgumentError(MeshwrightError, TypeError):
    """An argument has the wrong type."""


class StrategyError(MeshwrightError, ValueError):
    """A `Strategy` has a bad value, or a pin that cannot be honoured."""


class MemoryLimitError(StrategyError, MemoryError):
    """No plan fits the memory of a device."""


class UnknownOptionError(StrategyError, TypeError):
    """A `Strategy` was given a field that it does not have."""


class ModelError(MeshwrightError, ValueError):
    """The module, loss or optimizer cannot be used as given."""


class ModeError(MeshwrightError, ValueError, RuntimeError):
    """A mode lacks its loss or its optimizer."""


class BatchError(MeshwrightError, ValueError, RuntimeError):
    """A batch does not fit the model, or the ranks disagree on it."""


class LoaderError(MeshwrightError, ValueError):
    """A loader cannot be shared among the ranks."""


class CaptureError(MeshwrightError, RuntimeError):
    """A step cannot be recorded as one fixed graph."""


class OperatorError(MeshwrightError, NotImplementedError):
    """An operation has no meaning on a distributed tensor."""


class CheckpointError(MeshwrightError, ValueError, RuntimeError):
    """A checkpoint or a file of weights is damaged, or does not fit what it is loaded into."""


class StorageError(CheckpointError, OSError):
    """A checkpoint or a file of weights cannot be written or read."""


class MissingFileError(StorageError, FileNotFoundError):
    """There is no checkpoint or file of weights at that path."""


class ClusterError(MeshwrightError, ValueError):
    """A cluster, or the file that describes it, has a wrong key, unit or value."""


class PlanError(StrategyError):
    """A plan's file is damaged, or the plan was made for another graph or cluster."""


class CommunicationError(MeshwrightError, RuntimeError):
    """The ranks cannot meet, or one of them has died, frozen or been cut off."""


class MismatchError(CommunicationError):
    """Ranks made different collective calls, or some ended without making one."""


class RankError(MeshwrightError, RuntimeError):
    """Another rank failed. The message holds its error."""


class CheckpointWarning(UserWarning):
    """Some of what was saved is not used, or some of the model is not in the file."""


class EagerWarning(UserWarning):
    """The model cannot be captured, so its steps run eagerly."""
