"""Dates, times and durations with digits beyond the microseconds that Python's own types hold.

Each is the plain value, rounded down, plus 1 to 999 nanoseconds. A value in whole microseconds is
always of the plain type. The attributes have the names that pandas gives them.
"""

import operator
from collections.abc import Callable
from datetime import datetime, time, timedelta
from typing import Any

_MICROSECOND = timedelta(microseconds=1)


def extra_ns(value: Any) -> int:
    """The nanoseconds beyond the last microsecond, also of a pandas value."""
    return getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0)


def total_ns(span: timedelta) -> int:
    return timedelta.__floordiv__(span, _MICROSECOND) * 1000 + extra_ns(span)


def without_ns(value: Any) -> Any:
    """A datetime, time or timedelta of any subclass in the plain type, rounded down."""
    if isinstance(value, timedelta):
        # pandas keeps a long duration outside the base class, whose fields others redefine.
        own = value if hasattr(value, "nanoseconds") else timedelta.__pos__(value)
        return timedelta(own.days, own.seconds, own.microseconds)
    clock = value.hour, value.minute, value.second, value.microsecond, value.tzinfo
    if isinstance(value, time):
        return time(*clock, fold=value.fold)
    return datetime(value.year, value.month, value.day, *clock, fold=value.fold)


def with_ns(value: Any, extra: int) -> Any:
    """A plain datetime, time or timedelta, made later or longer by 0 to 999 nanoseconds.

    Pickles in `pairs` files name this function, so it must stay in this module.
    """
    if not extra:
        return value
    exact: Any
    if isinstance(value, timedelta):
        exact = NanoTimedelta(value.days, value.seconds, value.microseconds)
        exact.nanoseconds = extra
        return exact
    clock = value.hour, value.minute, value.second, value.microsecond, value.tzinfo
    if isinstance(value, time):
        exact = NanoTime(*clock, fold=value.fold)
    else:
        # Not `combine`, which drops `fold` for a subclass.
        exact = NanoDatetime(value.year, value.month, value.day, *clock, fold=value.fold)
    exact.nanosecond = extra
    return exact


def _shifted(value: Any, by_ns: int) -> Any:
    micros, extra = divmod(extra_ns(value) + by_ns, 1000)
    return with_ns(without_ns(value) + timedelta(microseconds=micros), extra)


def _span(nanoseconds: int) -> Any:
    return _shifted(timedelta(), nanoseconds)


def _comparison(compare: Callable[[Any, Any], bool]) -> Any:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, type(plain := without_ns(self))):
            return NotImplemented
        return compare((plain, extra_ns(self)), (without_ns(other), extra_ns(other)))

    return method


class _Exact:
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __hash__(self) -> int:
        return hash(without_ns(self)) ^ extra_ns(self)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return with_ns, (without_ns(self), extra_ns(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


class _Clock(_Exact):
    nanosecond = 0

    def replace(self, *fields: Any, **named: Any) -> Any:
        """Setting `microsecond` sets the whole fraction, so `microsecond=0` gives whole seconds."""
        extra = named.pop("nanosecond", 0 if "microsecond" in named else self.nanosecond)
        return with_ns(without_ns(self).replace(*fields, **named), extra)

    __replace__ = replace

    def _with_digits(self, timespec: str, *separator: str) -> str:
        if timespec not in ("auto", "nanoseconds"):
            return str(without_ns(self).isoformat(*separator, timespec))
        text: str = without_ns(self).isoformat(*separator, "microseconds")
        end = text.index(".", 11 * len(separator)) + 7
        return f"{text[:end]}{self.nanosecond:03}{text[end:]}"


class NanoTime(_Clock, time):
    """A time of day with a `nanosecond`."""

    def isoformat(self, timespec: str = "auto") -> str:
        return self._with_digits(timespec)


class NanoDatetime(_Clock, datetime):
    """A datetime with a `nanosecond`."""

    def isoformat(self, sep: str = "T", timespec: str = "auto") -> str:
        return self._with_digits(timespec, sep)

    def astimezone(self, tz: Any = None) -> Any:
        return with_ns(without_ns(self).astimezone(tz), self.nanosecond)

    def time(self) -> Any:
        return with_ns(super().time(), self.nanosecond)

    def timetz(self) -> Any:
        return with_ns(super().timetz(), self.nanosecond)

    def __add__(self, other: Any) -> Any:
        return _shifted(self, total_ns(other)) if isinstance(other, timedelta) else NotImplemented

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        if isinstance(other, datetime):
            return _shifted(without_ns(self) - without_ns(other), self.nanosecond - extra_ns(other))
        return _shifted(self, -total_ns(other)) if isinstance(other, timedelta) else NotImplemented

    def __rsub__(self, other: Any) -> Any:
        return -(self - other) if isinstance(other, datetime) else NotImplemented


class NanoTimedelta(_Exact, timedelta):
    """A timedelta with `nanoseconds`.

    `plain_datetime + span` drops the nanoseconds, so write `span + plain_datetime`.
    """

    nanoseconds = 0

    def __str__(self) -> str:
        whole = timedelta(self.days, self.seconds)
        return f"{whole}.{self.microseconds:06}{self.nanoseconds:03}"

    def total_seconds(self) -> float:
        return total_ns(self) / 10**9

    def __bool__(self) -> bool:
        return bool(total_ns(self))

    def __pos__(self) -> Any:
        return self

    def __neg__(self) -> Any:
        return _span(-total_ns(self))

    def __abs__(self) -> Any:
        return _span(abs(total_ns(self)))

    def __add__(self, other: Any) -> Any:
        if isinstance(other, datetime | timedelta):
            return _shifted(other, total_ns(self))
        return NotImplemented

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return _shifted(self, -total_ns(other)) if isinstance(other, timedelta) else NotImplemented

    def __rsub__(self, other: Any) -> Any:
        return (-self).__add__(other)

    def __mul__(self, factor: Any) -> Any:
        return _span(round(total_ns(self) * factor))

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        if isinstance(other, timedelta):
            return total_ns(self) / total_ns(other)
        from fractions import Fraction

        return _span(round(total_ns(self) / Fraction(other)))

    def __rtruediv__(self, other: timedelta) -> float:
        return total_ns(other) / total_ns(self)

    def __floordiv__(self, other: Any) -> Any:
        if isinstance(other, timedelta):
            return total_ns(self) // total_ns(other)
        return _span(total_ns(self) // other)

    def __rfloordiv__(self, other: timedelta) -> int:
        return total_ns(other) // total_ns(self)

    def __mod__(self, other: timedelta) -> Any:
        return _span(total_ns(self) % total_ns(other))

    def __rmod__(self, other: timedelta) -> Any:
        return _span(total_ns(other) % total_ns(self))

    def __divmod__(self, other: timedelta) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: timedelta) -> Any:
        return other // self, other % self
