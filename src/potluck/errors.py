"""The base of every failure that is not a wrong argument."""

import builtins
from typing import Any


class Error(Exception):
    """A failure of potluck's. Its message names the cause and the remedy."""

    __module__ = "potluck"

    def __reduce__(self) -> Any:
        """A subclass of ours is internal, and may move. Its pickle keeps the message and built-in class."""
        if type(self).__module__.partition(".")[0] != "potluck":
            return super().__reduce__()
        return restore_error, (builtin_base(type(self)), *self.args), vars(self)


class OutOfMemory(Error, MemoryError):
    """The work needs more memory than a device has or may use. A smaller batch may fit."""


class DeviceLost(Error):
    """A device has crashed or was reset, and all that it held is gone. The message begins with its id."""

    @property
    def device(self) -> str:
        """Its id, or "cuda", since a fault ends all of a process's work on CUDA devices."""
        return str(self).split()[0].lower()

    @property
    def cause(self) -> str:
        return str(self).partition(". ")[0].rstrip(".")


def builtin_base(kind: type) -> Any:
    """The nearest of Python's own classes, which any other process knows too."""
    return next(base for base in kind.__mro__ if getattr(builtins, base.__name__, None) is base)


def error_class(builtin: type[BaseException], ours: type[Error] = Error) -> type[Error]:
    """A class whose errors are caught as either of these, and are made from a message alone."""
    simple = issubclass(builtin, Exception) and not issubclass(builtin, UnicodeError | BaseExceptionGroup)
    bases = (ours, builtin) if simple and not issubclass(ours, builtin) else (ours,)
    if bases == (Error,):
        return Error
    plain = {"__init__": Exception.__init__, "__str__": Exception.__str__, "__module__": "potluck"}
    return type(ours.__name__, bases, plain)


class CaptureError(Error):
    """The model's Python cannot be made into one graph."""


class NotForTheEngine(Error):
    """Why the generation engine does not take a model or an option. It has made no token yet."""


def restore_error(builtin: type[BaseException], *args: object) -> Error:
    return error_class(builtin)(*args)


restore_error.__module__ = "potluck"
