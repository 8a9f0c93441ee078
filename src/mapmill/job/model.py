"""Jobs, steps and loops as users define them. Each checks its arguments when it is made."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar, Protocol, TypeAlias, TypeVar, overload

from mapmill.job.builtins import Builtin, top
from mapmill.job.output_table import checked_table, with_last_mapper
from mapmill.job.outputs import checked_outputs
from mapmill.spec.csv_options import checked_csv
from mapmill.spec.errors import UsageError
from mapmill.spec.formats import INPUT_FORMATS, JOB_INPUT, MAX_REDUCERS, InputFormat
from mapmill.spec.job import readers_of
from mapmill.spec.table import OutputTable

if TYPE_CHECKING:
    import pyarrow as pa

Function = Callable[..., Any]
# Takes a file's name and its unpacked bytes, and yields its records.
InputFunction = Callable[[str, BinaryIO], Iterable[Any]]
F = TypeVar("F", bound=Function)
MAX_CONCURRENCY = 10_000
_BATCH_MARK = "mapmill_batch"


class _TakesPair(Protocol):
    def __call__(self, key: Any, value: Any, /) -> object: ...


# A mapper, combiner or reducer: a function of two arguments, or a class whose instances are one.
StepFunction: TypeAlias = Callable[[Any, Any], object] | type[_TakesPair]


@overload
def batch(mapper: F, *, size: int | None = None) -> F: ...
@overload
def batch(*, size: int | None = None) -> Callable[[F], F]: ...
def batch(mapper: Function | None = None, *, size: int | None = None) -> Function:
    """Mark a mapper that takes `(source, pyarrow.RecordBatch)` and yields `(keys, values)`.

    With `size`, a batch has that many records: of one file, if the mapper uses `source`.
    """
    _require(
        size is None or (type(size) is int and size >= 1),
        f"a batch's size must be a whole number above 0, not {size!r}",
    )
    if mapper is None:
        return partial(batch, size=size)
    _require(callable(mapper), f"give a batch's size by name, as in @mr.batch(size={mapper!r})")
    setattr(mapper, _BATCH_MARK, size or True)
    return mapper


def _batch_mark(function: Any) -> Any:
    """The size of its batches, True if they may have any, or None if it takes records."""
    for each in (function, getattr(function, "__call__", None)):  # noqa: B004
        if hasattr(each, _BATCH_MARK):
            return getattr(each, _BATCH_MARK)
    return _batch_mark(function.func) if hasattr(function, "func") else None


def is_batch(function: Any) -> bool:
    return _batch_mark(function) is not None


def batch_size(function: Any) -> int | None:
    return mark if type(mark := _batch_mark(function)) is int else None


def is_async(function: Any) -> bool:
    """Whether it is `async def`, or a class, an object or a `partial` whose calls are."""
    if isinstance(function, partial):
        return is_async(function.func)
    return any(
        inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each)
        for each in (function, inspect.getattr_static(function, "__call__", None))
    )


class Adapter:
    """Base class of the functions that stand in for another framework's: commands and MRJobs.

    They read and yield lines of bytes, and restart for each input file.
    """

    # Whether it runs as a process of its own.
    is_program: ClassVar[bool] = False
    # Of a reducer: converts grouped keys to the strings that they are sorted by and passed as.
    sort_keys: Callable[[list[Any]], list[str]] | None = None
    # Of a mapper: how many leading fields of a key choose its partition.
    partition_fields: int | None = None


def adapter_of(function: Any) -> Adapter | type[Adapter]:
    """The adapter, or its class from a `partial`. Any other function gets the base's defaults."""
    found: Any = function.func if type(function) is partial else function
    kind: type = found if issubclass(type(found), type) else type(found)
    return found if issubclass(kind, Adapter) else Adapter


def streams(function: Any) -> bool:
    """Whether it is an adapter, and so works on lines of bytes."""
    return adapter_of(function) is not Adapter


class Wrapper(ABC):
    """An adapter's mapper, which calls the user's mapper and converts the pairs that it yields.

    It changes no pair of a `str` and a scalar, so for those the user's mapper can be inlined.
    """

    wrapped: Function | None

    @abstractmethod
    def __call__(self, source: Any, record: Any) -> Iterator[tuple[Any, Any]]: ...

    @abstractmethod
    def calls(self, sources: Iterable[Any], records: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
        """The arguments of the user's mapper for each record."""

    @abstractmethod
    def convert(self, pair: Any) -> tuple[Any, Any]: ...


def _require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def _names(option: str, names: str | Sequence[str] | None) -> tuple[str, ...]:
    listed = [] if names is None else names if isinstance(names, list | tuple) else [names]
    found = tuple(name for name in listed if isinstance(name, str))
    _require(len(found) == len(listed), f"{option} takes a name or a list of names")
    return found


class Step:
    """A map, and a shuffle and reduce if it has a reducer, a partitioner or an ordering."""

    # For a stored job that was pickled without it.
    concurrency = 1

    def __init__(
        self,
        mapper: StepFunction | None = None,
        combiner: StepFunction | None = None,
        reducer: StepFunction | None = None,
        *,
        reducers: int | None = None,
        partitioner: Callable[[Any, int], int] | None = None,
        sort_values: bool | Callable[[Any], Any] = False,
        total_order: bool = False,
        descending: bool = False,
        name: str | None = None,
        input: str | Sequence[str] | None = None,
        side: str | Sequence[str] | None = None,
        concurrency: int = 1,
    ) -> None:
        self.mapper: Function | None = mapper
        self.combiner: Function | None = combiner
        self.reducer: Function | None = reducer
        self.reducers, self.partitioner, self.sort_values = reducers, partitioner, sort_values
        self.total_order, self.descending, self.name = bool(total_order), bool(descending), name
        self.inputs, self.sides = _names("input", input), _names("side", side)
        self.concurrency = concurrency
        self._check_functions()
        self._check_concurrency()
        _require(
            reducers is None or (type(reducers) is int and 1 <= reducers <= MAX_REDUCERS),
            f"reducers must be a whole number from 1 to {MAX_REDUCERS:,}, not {reducers!r}",
        )
        _require(not (partitioner and total_order), "total_order leaves no room for a partitioner")
        _require(
            name is None or (isinstance(name, str) and name not in ("", JOB_INPUT)),
            f"a step cannot be named {name!r}",
        )

    def _check_functions(self) -> None:
        for role in ("mapper", "combiner", "reducer", "partitioner", "sort_values"):
            function = getattr(self, role)
            if function is None or (role == "sort_values" and isinstance(function, bool)):
                continue
            _require(callable(function), f"{role} must be a function, not {function!r}")
            _require(function is not top, "mr.top needs a number, as in mr.top(10)")
            _require(role == "mapper" or not is_batch(function), "only a mapper can be @mr.batch")
            _require(
                role == "mapper" or not is_async(function),
                f"only a mapper can be async def: make the {role} a plain function, and await "
                "in the mapper of a step of its own",
            )
            if any(function is plain for plain in (sum, min, max)) and role != "sort_values":
                name = function.__name__
                raise UsageError(f"{role} is Python's own {name}: did you mean mr.{name}?")
        _require(
            not hasattr(self.combiner, "finish") or isinstance(self.combiner, Builtin),
            "a combiner cannot have finish(): it may run any number of times",
        )
        _require(
            self.combiner is None or self.reducer is not None,
            "a combiner needs a reducer, since it sees only some of a key's values: "
            "give this function as reducer=..., or give both",
        )
        _require(
            self.combiner is None
            or adapter_of(self.combiner).is_program == adapter_of(self.reducer).is_program,
            "a combiner and its reducer must both be commands, or neither",
        )
        _require(
            not (self.partition_fields and (self.partitioner or self.total_order)),
            "partition_fields leaves no room for a partitioner or total_order",
        )
        if isinstance(self.combiner, Builtin) and self.combiner.name in ("count", "mean"):
            _require(
                self.builtin,
                f"{self.combiner} as a combiner would change the answer: give it as the reducer",
            )

    def _check_concurrency(self) -> None:
        count = self.concurrency
        _require(
            type(count) is int and 1 <= count <= MAX_CONCURRENCY,
            f"concurrency must be a whole number from 1 to {MAX_CONCURRENCY:,}, not {count!r}",
        )
        _require(
            count == 1 or not (self.mapper is None or streams(self.mapper)),
            "concurrency applies to a mapper that is a Python function, and this step has none",
        )

    @property
    def is_concurrent(self) -> bool:
        """Whether its mapper is called away from the task's thread: on threads or on a loop."""
        return self.concurrency > 1 or is_async(self.mapper)

    @property
    def partition_fields(self) -> int | None:
        return adapter_of(self.mapper).partition_fields

    @property
    def shuffles(self) -> bool:
        reasons = (self.reducer, self.partitioner, self.sort_values or None)
        return self.total_order or self.descending or any(each is not None for each in reasons)

    @property
    def builtin(self) -> Builtin | None:
        """The reducer, if it is a built-in that may combine by itself."""
        if not isinstance(self.reducer, Builtin) or self.sort_values:
            return None
        alike = isinstance(self.combiner, Builtin) and self.combiner.is_like(self.reducer)
        return self.reducer if self.combiner is None or alike else None


class Loop:
    """Repeat steps until a counter stays at zero for a round, or for `max_rounds` rounds."""

    def __init__(self, *steps: Step, until_zero: str | None = None, max_rounds: int) -> None:
        _require(
            steps and all(isinstance(step, Step) for step in steps),
            "mr.Loop takes one or more mr.Step, and no other loop",
        )
        _require(
            type(max_rounds) is int and max_rounds >= 1,
            f"max_rounds must be a whole number above 0, not {max_rounds!r}",
        )
        _require(until_zero is None or isinstance(until_zero, str), "until_zero names a counter")
        self.steps, self.until_zero, self.max_rounds = steps, until_zero, max_rounds


def checked_input_format(
    input_format: InputFormat | InputFunction | None,
) -> str | InputFunction | None:
    _require(
        callable(input_format) or input_format in (None, *INPUT_FORMATS),
        f"input_format must be one of {', '.join(INPUT_FORMATS)}, or a function that takes "
        f"(source, stream), not {input_format!r}",
    )
    return input_format


class Job:
    """Steps and loops, run in order. The output is the last step's, or those in `outputs`."""

    # For a stored job that was pickled without them.
    csv = checked_csv(None)
    input_columns: tuple[str, ...] | None = None
    table = OutputTable()
    outputs: Mapping[str, OutputTable] = MappingProxyType({})

    def __init__(
        self,
        *items: Step | Loop,
        input_format: InputFormat | InputFunction | None = None,
        input_columns: Sequence[str] | None = None,
        csv: Mapping[str, object] | None = None,
        output_folder: Callable[[Any, Any], str] | None = None,
        output_columns: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
        output_schema: "pa.Schema | Mapping[str, Any] | None" = None,
        partition_by: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> None:
        _require(
            items and all(isinstance(item, Step | Loop) for item in items),
            "mr.Job takes one or more mr.Step or mr.Loop, each as an argument of its own",
        )
        _require(output_folder is None or callable(output_folder), "output_folder takes a function")
        self.items, self.output_folder = items, output_folder
        self.input_format = checked_input_format(input_format)
        _require(
            not (output_folder and partition_by), "give output_folder or partition_by, not both"
        )
        self.csv = checked_csv(csv)
        if input_columns is not None:
            _require(
                isinstance(input_columns, list | tuple)
                and input_columns
                and all(isinstance(name, str) for name in input_columns),
                f"input_columns takes a list of one or more names, not {input_columns!r}",
            )
            self.input_columns = tuple(dict.fromkeys(input_columns))
        self.takes_arguments = False
        self.steps: list[Step] = []
        for item in items:
            for step in item.steps if isinstance(item, Loop) else [item]:
                self._check_names(step, in_loop=isinstance(item, Loop))
                self.steps.append(step)
        self._check_inputs()
        if outputs is None:
            table = checked_table(output_columns, output_schema, partition_by)
            self.table = with_last_mapper(table, self.steps)
        else:
            names = [step.name for step in self.steps if step.name]
            tables = checked_outputs(outputs, names, output_columns, output_schema, partition_by)
            self.outputs = {
                name: with_last_mapper(table, self.steps, name) for name, table in tables.items()
            }
            self._check_last_step()

    def _check_last_step(self) -> None:
        last, item = self.steps[-1], self.items[-1]
        used = last.name in self.outputs
        if isinstance(item, Loop):
            read = [name for step in item.steps for name in (*step.inputs, *step.sides)]
            used = used or bool(item.until_zero) or not item.steps[0].inputs or last.name in read
        _require(
            used,
            f"nothing writes or reads the last step, {self.step_name(len(self.steps) - 1)}: "
            f"{'' if last.name else 'name it and '}add it to outputs, or remove it",
        )

    def output_step(self, name: str) -> Step:
        """The last step with this name, or the last of all for the empty name."""
        return next(step for step in reversed(self.steps) if name in ("", step.name))

    def _check_names(self, step: Step, in_loop: bool) -> None:
        known = list(dict.fromkeys(earlier.name for earlier in self.steps if earlier.name))
        _require(JOB_INPUT not in step.sides, "side names a step; for a file, use --file")
        for name in step.sides:
            _require(
                name in known,
                f"no earlier step is named {name!r} (known: {', '.join(known) or 'none'})",
            )
        _require(in_loop or step.name not in known, f"two steps are named {step.name!r}")

    def _check_inputs(self) -> None:
        """A name that no step has is an input's, which only a run can check."""
        names = {self.step_name(number) for number in range(len(self.steps))}
        earlier = set[str | None]()
        for step in self.steps:
            for name in step.inputs:
                _require(
                    name in earlier or name not in names,
                    f"no earlier step is named {name!r}, and an input cannot have a step's name",
                )
            earlier.add(step.name)

    def step_name(self, number: int) -> str:
        return self.steps[number].name or f"step {number + 1}"


def takes_bytes(job: Job, input_name: str) -> bool:
    """Whether the first step that reads this input takes its lines undecoded."""
    readers = readers_of(input_name, [step.inputs for step in job.steps])
    return any(streams(job.steps[number].mapper) for number in readers[:1])
