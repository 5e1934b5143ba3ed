"""`devledger cordon` and `uncordon`."""


def cordon() -> None:
    raise NotImplementedError


def uncordon() -> None:
    raise NotImplementedError
