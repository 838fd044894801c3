from ._types import Reply


class Error(Exception):
    """A call that failed. Its message names the cause."""

    code: str
    """The name of the gRPC code, such as "NOT_FOUND"."""
    retryable: bool
    """Whether the same call may succeed later."""

    def __init__(self, message: str, code: str = "UNKNOWN", retryable: bool = False) -> None:
        super().__init__(message)
        self.code, self.retryable = code, retryable


class SaveError(Error):
    """The reply is whole, but its state could not be saved."""

    reply: Reply
