"""`devledger history`."""


def history() -> None:
    raise NotImplementedError
