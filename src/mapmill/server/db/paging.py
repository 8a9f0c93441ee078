"""Lists in pages, which stay right while rows come and go."""

from collections.abc import Callable
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, Connection, Row, Select

from mapmill.spec.api import Page

T = TypeVar("T")


def page(
    connection: Connection,
    query: Select[*tuple[Any, ...]],
    order: ColumnElement[int],
    cursor: int | None,
    limit: int,
    make: Callable[[Row[*tuple[Any, ...]]], T],
    newest_first: bool = False,
) -> Page[T]:
    if cursor is not None:
        query = query.where(order < cursor if newest_first else order > cursor)
    query = query.add_columns(order.label("place")).order_by(
        order.desc() if newest_first else order
    )
    rows = connection.execute(query.limit(limit + 1)).all()
    return Page(
        [make(row) for row in rows[:limit]], rows[limit - 1].place if rows[limit:] else None
    )
