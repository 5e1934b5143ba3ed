"""`devledger suspects`."""


def suspects() -> None:
    raise NotImplementedError
