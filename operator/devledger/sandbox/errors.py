"""The one error that the sandbox raises."""


class SandboxError(Exception):
    """Something that a person must fix. The message names the remedy."""
