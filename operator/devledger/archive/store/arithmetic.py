"""Integer arithmetic in SQL that gives the same results on both databases."""

from typing import Any

from sqlalchemy import BigInteger, ColumnElement, func, literal_column


def write_number(number: float) -> ColumnElement[Any]:
    """Returns a number as a part of the statement's text, which a database evaluates faster than a parameter."""
    return literal_column(str(number), BigInteger)


class Arithmetic:
    """The functions whose names depend on the database. Do not pass NULL, which the two treat differently."""

    def __init__(self, dialect: str) -> None:
        self._is_sqlite = dialect == "sqlite"

    def least(self, *numbers: ColumnElement[Any]) -> ColumnElement[Any]:
        function = func.min if self._is_sqlite else func.least
        return function(*numbers, type_=BigInteger)

    def greatest(self, *numbers: ColumnElement[Any]) -> ColumnElement[Any]:
        function = func.max if self._is_sqlite else func.greatest
        return function(*numbers, type_=BigInteger)
