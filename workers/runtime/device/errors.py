"""Recognises the device errors after which a process can do no more work."""

import re
import sys

# CUDA's "sticky" errors. The match starts at the message's start, so a request's text that is
# quoted later in it cannot end the replica.
_STICKY = re.compile(
    r"(CUDA|HIP)( driver)? error: (device-side assert|an illegal (memory access|instruction)"
    r"|misaligned address|unspecified launch failure|the launch timed out|hardware stack error"
    r"|invalid program counter|uncorrectable (ECC|NVLink) error"
    r"|operation not supported on global/shared address space)"
)


class FatalDeviceError(BaseException):
    """Ends the replica. As it is no `Exception`, no handler of a request's errors catches it."""


def check_device(error: BaseException) -> None:
    """Raise `FatalDeviceError` if every later call to the device would fail after `error`."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as failure:
            raise FatalDeviceError(str(failure)) from error
        return
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        if isinstance(cause, RuntimeError) and _STICKY.match(str(cause)):
            raise FatalDeviceError(str(cause)) from error
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__
