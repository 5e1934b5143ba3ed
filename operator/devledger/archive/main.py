"""Wires the archive together."""


def main(arguments: list[str]) -> None:
    raise NotImplementedError
