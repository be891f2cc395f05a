"""The conditions that a figure was measured in."""

from contextlib import suppress
from functools import cache
from typing import Any

import opforge
from opforge.manifest import nvrtc
from opforge.runtime.device import Device


def describe_device(device: Any) -> dict[str, Any]:
    facts: dict[str, Any] = {"opforge": opforge.__version__}
    if not device.is_host:
        facts |= {
            "arch": f"sm_{device.target.arch}",
            "multiprocessors": device.target.multiprocessors,
            "l2_bytes": device.target.l2_bytes,
            "nvrtc": nvrtc.version(),
        }
        if device.peak_bytes_per_second:  # It is 0 where the driver reports no memory clock.
            facts["peak_gb_per_s"] = round(device.peak_bytes_per_second / 1e9)
        with suppress(Exception):  # Containers often lack NVML, and cuda.core has no one class for its errors.
            from cuda.core import system

            facts["driver"] = ".".join(map(str, system.get_kernel_mode_driver_version()))
    return facts


def clocks(device: Device) -> dict[str, Any]:
    with suppress(Exception):
        monitor = _monitor(device)
        return {
            "sm_mhz": monitor.get_clock("sm").get_current_mhz(),
            "memory_mhz": monitor.get_clock("memory").get_current_mhz(),
            "throttle_reasons": [str(reason) for reason in monitor.current_clock_event_reasons],
        }
    return {}


@cache
def _monitor(device: Any) -> Any:
    from cuda.core import Device as CoreDevice

    return CoreDevice(device.ordinal).to_system_device()
