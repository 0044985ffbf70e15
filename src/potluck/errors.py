"""The base of every failure that is not a wrong argument."""


class Error(Exception):
    """A failure of potluck's. Its message names the cause and the remedy."""


class OutOfMemory(Error, MemoryError):
    """The work needs more memory than a device has or may use. A smaller batch may fit."""
