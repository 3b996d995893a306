"""Opens the device that a name such as "cuda:1" or "auto" stands for."""

from .. import _core
from .._errors import DeviceError
from .._log import log


def choose(name: str, needs_cpu: bool) -> tuple[str, _core.Device | None]:
    """Returns the chosen device's name, and the opened device or `None` for the CPU executor."""
    if name != "auto":
        return name, None if name == "cpu" else _core.Device(name)
    reasons = ["mmap, mlock and kv_type need it"] if needs_cpu else []
    for kind in [] if needs_cpu else _core.Device.built_in():
        try:
            device = _core.Device(kind)
        except DeviceError as error:
            reasons.append(str(error))
            continue
        if not (failed := [check["name"] for check in device.check() if check["problem"]]):
            log("info", f"device auto is {kind}")
            return kind, device
        reasons.append(f"{kind} failed the check of {failed[0]}; see `rushlight doctor`")
    log("info", f"device auto is the CPU: {'; '.join(reasons) or 'this build has no GPU'}")
    return "cpu", None
