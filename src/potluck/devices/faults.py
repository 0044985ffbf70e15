"""Tell a device that has failed from a program that has."""

from potluck.errors import DeviceLost

# After one of these CUDA and ROCm refuse all work until the process ends. A device-side assert does that too,
# but it is the model's or the data's fault, and would recur on any other device.
_FAULTS = (
    "unspecified launch failure",
    "an illegal memory access",
    "an illegal instruction",
    "the launch timed out",
    "uncorrectable ECC error",
    "uncorrectable NVLink error",
    "hardware stack error",
    "CUDA error: unknown error",
)


def lost_device(error: BaseException | None) -> DeviceLost | None:
    """The loss of a device, if this error is one or followed from one.

    >>> lost_device(RuntimeError("CUDA error: unspecified launch failure\\nFor debugging..."))
    DeviceLost('CUDA was lost to a fault: CUDA error: unspecified launch failure.')
    """
    while error is not None:
        if isinstance(error, DeviceLost):
            return error
        line = str(error).partition("\n")[0] if isinstance(error, RuntimeError) else ""
        if any(fault in line for fault in _FAULTS):
            return DeviceLost(f"CUDA was lost to a fault: {line}.")
        error = error.__cause__ or error.__context__
    return None
