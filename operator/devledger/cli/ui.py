"""`devledger ui`."""


def ui() -> None:
    raise NotImplementedError
