"""`devledger plan`."""


def plan() -> None:
    raise NotImplementedError
