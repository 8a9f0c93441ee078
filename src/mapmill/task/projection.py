"""Column projection: finds which columns of its input a job can read, so that readers skip others.

A mapper's bytecode must show that its record is used only as `row["name"]` or `row.get("name")`.
Any instruction that is not recognised means whole records.
"""

import builtins
import dis
import inspect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from mapmill.job.model import Job, Step, is_batch, streams
from mapmill.spec.formats import JOB_INPUT
from mapmill.spec.job import readers_of
from mapmill.task.codegen.inliner import SEES_ITS_FRAME, codes_in

# With these names, any function can see the variables of the mapper that calls it.
_SEES_CALLERS = {"f_locals", "getargvalues", "breakpoint", "set_trace"}
_FRAME_BUILTINS = [vars(builtins)[name] for name in SEES_ITS_FRAME & vars(builtins).keys()]
# How many calls away from the mapper those names are looked for.
_CALL_DEPTH = 3
_PUSHES = {"LOAD_CONST", "LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_DEREF", "LOAD_GLOBAL", "PUSH_NULL"}
_JUMPS = {dis.opname[opcode] for opcode in dis.hasjrel}


class WholeRecord(dict[str, Any]):
    """An input record in a failure snapshot, which the job's `input_columns` still apply to.

    Pickles in stored snapshots name this class, so it must stay in this module.
    """

    def as_given(self, job: Job) -> Any:
        return project([self], job.input_columns)[0] if job.input_columns else dict(self)


class _Instruction(NamedTuple):
    """A bytecode instruction, in a form that Python 3.11 to 3.13 share."""

    name: str
    argument: Any
    stack_effect: int


def _instructions(code: CodeType) -> Iterator[_Instruction]:
    for each in dis.get_instructions(code):
        name = each.opname
        if name.count("_FAST") == 2:  # Two in one, such as STORE_FAST_LOAD_FAST.
            for half, variable in zip(name.split("_FAST_", 1), each.argval, strict=True):
                verb = half.partition("_")[0]
                yield _Instruction(f"{verb}_FAST", variable, 1 if verb == "LOAD" else -1)
        elif name not in ("EXTENDED_ARG", "NOP"):
            if name == "LOAD_ATTR" and "NULL|self" in each.argrepr:
                name = "LOAD_METHOD"
            yield _Instruction(name, each.argval, dis.stack_effect(each.opcode, each.arg))


def _is_whole_argument(following: Sequence[_Instruction]) -> bool:
    """Whether the value on top of the stack reaches a call untouched, as its first argument."""
    above = 0
    for name, argument, stack_effect in following:
        if name in ("PRECALL", "CALL") and above <= 1 and argument == above + 1:
            return True
        only_pushes = name in _PUSHES or (name.startswith("BUILD_") and argument == 0)
        if name in _JUMPS or name in ("SWAP", "COPY") or not (above or only_pushes):
            return False
        if (above := above + stack_effect) < 1:
            return False
    return False


def _column_read(following: Sequence[_Instruction]) -> str | None:
    """The constant name that the instructions after a load of the record look up in it."""
    match following:
        case [("LOAD_CONST", str(name), _), ("BINARY_SUBSCR", _, _), *_]:
            return name
        case [("LOAD_METHOD", "get", _), ("LOAD_CONST", str(name), _), *rest]:
            return name if _is_whole_argument(rest) else None
    return None


def _columns_read(code: CodeType, variable: str) -> Iterator[str | None]:
    """A column for each use of the variable, or None for a use that may see the whole record."""
    is_cell = variable in (*code.co_cellvars, *code.co_freevars)
    instructions = list(_instructions(code))
    for at, (name, argument, _) in enumerate(instructions):
        is_variable = any(kind in name for kind in ("FAST", "DEREF", "CLOSURE", "CELL"))
        if not is_variable or argument != variable:
            continue
        if name == ("LOAD_DEREF" if is_cell else "LOAD_FAST"):
            yield _column_read(instructions[at + 1 :])
        # These three hand the variable to an inner function, which is followed below.
        elif name not in ("MAKE_CELL", "LOAD_CLOSURE", "LOAD_FAST"):
            yield None
    for constant in code.co_consts:
        if isinstance(constant, CodeType) and variable in constant.co_freevars:
            yield from _columns_read(constant, variable)
        elif isinstance(constant, str) and f"@{variable}" in constant:  # As in a pandas query.
            yield None


def _names_in(function: FunctionType) -> set[str]:
    return {name for code in codes_in(function.__code__) for name in code.co_names}


def _referred_to(function: FunctionType, owner: type) -> list[Any]:
    """The objects that a function names, directly or in a module, a class or its own class."""
    names = _names_in(function)
    found = [function.__globals__[name] for name in names if name in function.__globals__]
    found += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is still empty.
            found.append(cell.cell_contents)
    holders: list[object] = [each for each in found if type(each) is ModuleType]
    holders += [
        base for each in (owner, *found) if issubclass(type(each), type) for base in each.__mro__
    ]
    return found + [vars(each)[name] for each in holders for name in names & vars(each).keys()]


def _sees_frames(mapper: FunctionType, owner: type) -> bool:
    """Whether it, or a function that it names, may reach the record through the mapper's frame."""
    aliased = any(each is own for each in _referred_to(mapper, owner) for own in _FRAME_BUILTINS)
    if aliased or SEES_ITS_FRAME & _names_in(mapper):
        return True
    functions, newest = {mapper}, {mapper}
    for _ in range(_CALL_DEPTH):
        named = (each for function in newest for each in _referred_to(function, owner))
        newest = {each for each in named if type(each) is FunctionType} - functions
        functions |= newest
    return any(_SEES_CALLERS & _names_in(function) for function in functions)


def _called(mapper: Any) -> tuple[Any, int, type] | None:
    """What a call of the mapper runs, the position of `source`, and the class it is called on.

    For a function, a method, a callable object, its class, or a `partial` of one of them.
    """
    position = 0
    owner: type = object
    if type(mapper) is partial:
        position, mapper = position + len(mapper.args), mapper.func
    if type(mapper) is MethodType:
        position, owner, mapper = position + 1, type(mapper.__self__), mapper.__func__
    elif type(mapper) is type:
        if inspect.getattr_static(mapper, "__new__") is not object.__new__:
            return None
        position, owner = 1, mapper
        mapper = inspect.getattr_static(owner, "__call__", None)
    elif type(mapper) is not FunctionType and not isinstance(mapper, type):
        position, owner = position + 1, type(mapper)
        mapper = inspect.getattr_static(owner, "__call__", None)
    return mapper, position, owner


def _receiver(mapper: Any) -> tuple[FunctionType, str, type] | None:
    """The function that is given the record, its parameter for it, and its class."""
    function, position, owner = _called(mapper) or (None, 0, object)
    if type(function) is not FunctionType or position + 1 >= function.__code__.co_argcount:
        return None
    return function, function.__code__.co_varnames[position + 1], owner


def reads_source(mapper: Any) -> bool:
    """Whether the mapper may use its first argument. A decorator with `*args` is looked past."""
    function, position, owner = _called(mapper) or (None, 0, object)
    while type(function) is FunctionType and position >= function.__code__.co_argcount:
        function = getattr(function, "__wrapped__", None)
    if type(function) is not FunctionType:
        return True
    variable = (code := function.__code__).co_varnames[position]
    loads = (each.argument for each in _instructions(code) if each.name.startswith("LOAD_FAST"))
    return variable in code.co_cellvars or variable in loads or _sees_frames(function, owner)


def _mapper_columns(mapper: Any) -> list[str | None]:
    if not (receiver := _receiver(mapper)):
        return [None]
    function, variable, owner = receiver
    columns = list(_columns_read(function.__code__, variable))
    return [None] if None in columns or _sees_frames(function, owner) else columns


def columns_of(job: Job, input_name: str = JOB_INPUT) -> tuple[str, ...] | None:
    """The columns that the job reads from an input, or None for whole records.

    All steps that read the input get the same columns, so that they agree on its bad records.
    """
    if job.input_columns is not None:
        return job.input_columns
    readers = [job.steps[at] for at in readers_of(input_name, [step.inputs for step in job.steps])]
    # A command is given its records without being called, so its code shows nothing.
    if any(is_batch(step.mapper) or streams(step.mapper) for step in readers):
        return None
    columns = [column for step in readers for column in _mapper_columns(step.mapper)]
    names = [column for column in columns if column is not None]
    return tuple(dict.fromkeys(names)) if len(names) == len(columns) else None


def can_reuse_record(job: Job, step: Step, input_name: str = JOB_INPUT) -> bool:
    """Whether the step's mapper only looks up columns, and only while its call lasts."""
    if step.is_concurrent or job.input_columns is not None or columns_of(job, input_name) is None:
        return False
    if not (receiver := _receiver(step.mapper)) or None in _mapper_columns(step.mapper):
        return False
    function, variable, _ = receiver
    code = function.__code__
    # An inner function could outlive the call, and so could the traceback of a caught exception.
    catches = any(each.name == "PUSH_EXC_INFO" for each in _instructions(code))
    return variable not in code.co_cellvars and not catches


def project(items: Any, columns: Sequence[str]) -> Any:
    """A list of records or an Arrow batch, with those of these columns that it has, in order."""
    if not isinstance(items, list):
        return items.select([name for name in columns if name in items.schema.names])
    return [
        {name: item[name] for name in columns if name in item} if isinstance(item, dict) else item
        for item in items
    ]
