"""Devices' peak FLOP/s for dense 16-bit matrix products, from their makers' data sheets."""

import re

# The first that matches counts.
_PEAK_TFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "H[12]00 NVL": 835,
    "H100 PCIe": 756,
    "G?H[12]00": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "A10": 125,
    "V100-SXM2": 125,
    "V100-PCIE": 112,
    "T4": 65,
    "MI3(00|25)X": 1307,
}


def peak_flops(device_name: str) -> float:
    """0 if it is unknown, as for a slice of a device."""
    found = (peak for name, peak in _PEAK_TFLOPS.items() if re.search(rf"\b{name}\b", device_name))
    return 0 if "MIG" in device_name else next(found, 0) * 1e12
