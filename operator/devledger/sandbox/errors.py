"""The errors that the sandbox raises."""


class SandboxError(Exception):
    """Something that a person must fix. The message names the remedy."""


class RefusedError(SandboxError):
    """The API server answered with an error."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
