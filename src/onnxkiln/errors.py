"""Every failure that onnxkiln reports."""


class OnnxkilnError(Exception):
    """The base of all onnxkiln's errors."""

    node: str | None = None
    """The node at fault, such as `node 'conv1' (Conv)`, where there is one."""

    def __str__(self) -> str:
        return f"{self.node}: {super().__str__()}" if self.node else super().__str__()


class ModelError(OnnxkilnError):
    """The model cannot be read, or breaks a rule of ONNX."""


class UnsupportedError(OnnxkilnError):
    """The model is valid, but the chosen engine cannot run it."""


class InputError(OnnxkilnError, ValueError):
    """A feed, an output name or an option is not what the model or the call expects."""


class OperandError(OnnxkilnError):
    """A node's operands do not fit it: shapes that disagree, an index out of range."""


class ToolchainError(OnnxkilnError):
    """The C compiler or the cache could not produce a library."""


class TerminatedError(OnnxkilnError):
    """The caller stopped the run through its `RunOptions`."""


class VerificationError(OnnxkilnError):
    """An export does not give the NumPy engine's results."""


class FallbackWarning(UserWarning):
    """With `engine="auto"`, some numeric work runs in NumPy."""
