"""What the CUDA driver and the MPI library report about GPUs. It needs no PyTorch."""

import ctypes
import os

from mpisgd.runtime.communicator import load_mpi


def is_mpi_cuda_aware() -> bool:
    """Return whether MPI accepts device buffers. MPISGD_CUDA_AWARE, as 0 or 1, overrides the library's answer."""
    if override := os.environ.get("MPISGD_CUDA_AWARE"):
        return override == "1"
    query = getattr(ctypes.CDLL(load_mpi().__file__), "MPIX_Query_cuda_support", None)  # Open MPI's and MPICH's
    return bool(query and query())


def list_cuda_devices() -> dict[str, str]:
    """Return the names of the GPUs that this process may use, by their PCI addresses."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return {}
    count, device, devices = ctypes.c_int(), ctypes.c_int(), {}
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):  # a driver without a visible device
        return {}
    for index in range(count.value):
        address, name = ctypes.create_string_buffer(256), ctypes.create_string_buffer(256)
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetPCIBusId(address, len(address), device)
        driver.cuDeviceGetName(name, len(name), device)
        devices[address.value.decode()] = name.value.decode()
    return devices
