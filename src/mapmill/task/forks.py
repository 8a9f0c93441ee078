"""Ends a child process that user code has forked, before it can act as the task.

The child inherits the task's open files and its connection to the parent process. It exits, with no
clean-up of ours, where it leaves the user's function. Only the child is traced to find that point,
so the task itself pays nothing.
"""

import io
import os
import sys
import traceback
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any, NoReturn

from mapmill.task.calls import FunctionRunner
from mapmill.task.codegen.rewrite import OURS
from mapmill.task.errors import OUR_FILES


def flush_streams() -> None:
    """User code may have closed them, or put anything in their place."""
    for name in ("stdout", "stderr", "__stdout__", "__stderr__"):
        with suppress(Exception):
            getattr(sys, name).flush()


def _exit(user_frame: FrameType, error: BaseException | None) -> NoReturn:
    """With the status and the message that Python would give."""
    status = 0 if error is None else 1
    try:
        if not isinstance(error, SystemExit):
            if error is not None:
                traceback.print_exception(error)
        elif isinstance(error.code, int | None):
            status = (error.code or 0) & 0xFF
        else:
            print(error.code, file=sys.stderr)
        flush_streams()
        # Python's own exit would close the files that the user's functions have open.
        unwound = traceback.walk_tb(None if error is None else error.__traceback__)
        for frame in (user_frame, *(frame for frame, _ in unwound if not _is_ours(frame))):
            for value in frame.f_locals.values():
                with suppress(Exception):
                    if isinstance(value, io.IOBase):
                        value.close()
    finally:
        os._exit(status)


def _is_ours(frame: FrameType) -> bool:
    name = frame.f_code.co_filename
    return name.startswith(OUR_FILES) and not name.startswith("<frozen")


def _exit_on_leaving(user_frame: FrameType, engine_frame: FrameType) -> None:
    left = False
    # An inlined function may loop over the records itself, on its first line.
    loops = f"{OURS}calls" in user_frame.f_code.co_varnames

    def trace_user(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal left
        left = event == "return"
        if event == "line" and frame.f_lineno == frame.f_code.co_firstlineno:
            _exit(user_frame, None)
        return trace_user

    def trace_engine(frame: FrameType, event: str, argument: Any) -> NoReturn:
        # Since Python 3.12, a generator's return shows as a StopIteration with no traceback.
        raised = event == "exception" and argument[2] is not None
        _exit(user_frame, argument[1].with_traceback(argument[2]) if raised else None)

    def on_call(frame: FrameType, event: str, argument: Any) -> None:
        # An inlined function passes on a full batch of pairs without returning.
        if left or frame.f_code is FunctionRunner.flush.__code__:
            _exit(user_frame, None)

    user_frame.f_trace, user_frame.f_trace_lines, engine_frame.f_trace = (
        trace_user,
        loops,
        trace_engine,
    )
    sys.settrace(on_call)


def guard_forks(task_body: CodeType) -> None:
    """Applies to forks that are made while this code is running."""

    def in_child() -> None:
        stack = [frame for frame, _ in traceback.walk_stack(sys._getframe().f_back)]
        # Its children always end with os._exit, and tracing would slow them.
        if not stack or stack[0].f_globals.get("__name__") == "multiprocessing.popen_fork":
            return
        if any(frame.f_code is task_body for frame in stack):
            at = next(at for at, frame in enumerate(stack) if _is_ours(frame))
            if at:
                _exit_on_leaving(stack[at - 1], stack[at])

    os.register_at_fork(after_in_child=in_child)
