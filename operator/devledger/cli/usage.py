"""`devledger usage`."""


def usage() -> None:
    raise NotImplementedError
