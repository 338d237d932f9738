"""Failures in the user's own code, which are shown with the user's traceback and none of ours."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from tokenmill.tasks.common.errors import RAISED, InputError, TokenmillError

HIDDEN_PACKAGES = ("tokenmill", "dask", "distributed", "tlz", "toolz", "contextlib", "importlib")
SHOWN_CHARS = 2000  # of an exception's message, which may quote a whole batch


class UserCodeError(InputError):
    """The user's code raised an exception."""


@contextmanager
def running_user_code(subject: str) -> Iterator[None]:
    """Turn an exception into a UserCodeError. `subject` names the code, and starts the message."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, TokenmillError):  # such as a bad record in a bag from `tokenmill.read`
            raise
        raise UserCodeError(f"{subject} {RAISED}{format_user_traceback(error)}") from None


def format_user_traceback(error: BaseException) -> str:
    """An exception as Python prints it, less the frames of tokenmill and Dask."""
    frames = [
        traceback.FrameSummary(_get_frame_file(frame), line, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if _get_frame_package(frame) not in HIDDEN_PACKAGES
    ]
    stack = "".join(traceback.format_list(frames))
    message = "".join(traceback.format_exception_only(error)).rstrip()[:SHOWN_CHARS]
    return f"Traceback (most recent call last):\n{stack}{message}" if stack else message


def is_raised_by_tokenmill(error: BaseException) -> bool:
    """Whether any of tokenmill's code is in its traceback."""
    return any(_get_frame_package(frame) == "tokenmill" for frame, _ in traceback.walk_tb(error.__traceback__))


def _get_frame_file(frame: FrameType) -> str:
    """Return a frame's file. cloudpickle drops the name of a function's file, but keeps that of its module."""
    name = frame.f_code.co_filename
    return str(frame.f_globals.get("__file__", name)) if name == "<dynamic-code>" else name


def _get_frame_package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]
