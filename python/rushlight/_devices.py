"""Turns the name of a device into one that is open."""

import logging

from . import _core
from ._errors import DeviceError

_log = logging.getLogger("rushlight")


def choose(name: str, needs_cpu: bool) -> tuple[str, _core.Device | None]:
    """What `name` comes to. `None` stands for the CPU executor."""
    if name != "auto":
        return name, None if name == "cpu" else _core.Device(name)
    reasons = ["mmap and kv_type need it"] if needs_cpu else []
    for kind in [] if needs_cpu else _core.Device.built_in():
        try:
            device = _core.Device(kind)
        except DeviceError as error:
            reasons.append(str(error))
            continue
        if not (failed := [name for name, _, problem in device.check() if problem]):
            _log.info("device auto is %s", kind)
            return kind, device
        reasons.append(f"{kind} failed the check of {failed[0]}; see `rushlight doctor`")
    _log.info("device auto is the CPU: %s", "; ".join(reasons) or "this build has no GPU")
    return "cpu", None
