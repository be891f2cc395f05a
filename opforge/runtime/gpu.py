"""Runs a plan on a GPU, in the primary context that torch, CuPy and JAX use too."""

import ctypes
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from cuda.bindings import driver

from opforge.errors import ArgumentError, DeviceError, MissingToolError, TooLargeError, UnsupportedError
from opforge.generator import Entry, Launch, Target
from opforge.runtime.device import GEOMETRY, Buffer, Device, Launcher

_CONFIG_BYTES = GEOMETRY.size + 16  # Then come the attributes' address and count.
_OLDEST_ARCH = 75


def checked(returned: tuple[Any, ...]) -> Any:
    """A driver call's result, or its error raised."""
    status, *results = returned
    if status:
        raise DeviceError(f"CUDA reports {status.name}")
    return results[0] if len(results) == 1 else results


def device_count() -> int:
    try:
        checked(driver.cuInit(0))
    except DeviceError as error:
        raise MissingToolError(f"no usable GPU ({error})") from None
    except RuntimeError:
        raise MissingToolError("no NVIDIA driver was found") from None
    if (version := checked(driver.cuDriverGetVersion())) < 13000:
        raise MissingToolError(f"the NVIDIA driver offers CUDA {version // 1000}, and opforge needs 13")
    return int(checked(driver.cuDeviceGetCount()))


def require_usable(ordinal: int) -> None:
    if not 0 <= ordinal < device_count():
        raise ArgumentError(f"there is no GPU {ordinal}; this machine has {device_count()}")
    if (arch := _arch(ordinal)) < _OLDEST_ARCH:
        raise MissingToolError(f"GPU {ordinal} is sm_{arch}, and opforge needs sm_{_OLDEST_ARCH} or later")


def _arch(ordinal: int) -> int:
    return 10 * _attribute(ordinal, "COMPUTE_CAPABILITY_MAJOR") + _attribute(ordinal, "COMPUTE_CAPABILITY_MINOR")


def _attribute(ordinal: int, name: str) -> int:
    attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(checked(driver.cuDeviceGetAttribute(attribute, checked(driver.cuDeviceGet(ordinal)))))


def ignore_captures_in_this_thread() -> None:
    """Or its waits would break a graph capture in any other."""
    driver.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)


def current_ordinal() -> int:
    """The GPU of this thread's context, or the first."""
    status, device = driver.cuCtxGetDevice()
    return 0 if status else int(device)


class Gpu(Device):
    is_host = False

    def __init__(self, ordinal: int) -> None:
        require_usable(ordinal)
        self.ordinal: int = ordinal
        self.handle = checked(driver.cuDeviceGet(ordinal))
        self.context = checked(driver.cuDevicePrimaryCtxRetain(self.handle))
        self.target = Target(
            name=checked(driver.cuDeviceGetName(256, self.handle)).split(b"\0")[0].decode(),
            arch=_arch(ordinal),
            multiprocessors=self.attribute("MULTIPROCESSOR_COUNT"),
            l2_bytes=self.attribute("L2_CACHE_SIZE"),
            most_blocks=self.attribute("MAX_BLOCKS_PER_MULTIPROCESSOR"),
        )
        self._occupancy: dict[tuple[int, int, int], int] = {}

    @cached_property
    def peak_bytes_per_second(self) -> float:
        """Two transfers per memory clock, over the whole bus; 0 where the driver does not know that clock."""
        return 2 * 1e3 * self.attribute("MEMORY_CLOCK_RATE") * self.attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8

    def attribute(self, name: str) -> int:
        return _attribute(self.ordinal, name)

    def has_native_atomics_with(self, ordinal: int) -> bool:
        attribute = driver.CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
        other = checked(driver.cuDeviceGet(ordinal))
        return bool(checked(driver.cuDeviceGetP2PAttribute(attribute, self.handle, other)))

    @contextmanager
    def current(self) -> Iterator[None]:
        checked(driver.cuCtxPushCurrent(self.context))
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def load(self, binary: bytes, symbols: Sequence[str]) -> list[Any]:
        with self.current():
            module = checked(driver.cuModuleLoadData(binary))
            return [checked(driver.cuModuleGetFunction(module, symbol.encode())) for symbol in symbols]

    def launcher(self, function: Any, launch: Launch, pdl: bool) -> Launcher:
        if launch.entry.cluster > 1 and self.target.arch < 90:
            raise UnsupportedError(
                f"this configuration's clusters need sm_90 or later, and {self.target.name} is sm_{self.target.arch}"
            )
        if launch.needs_resident:
            self._require_residency(function, launch)
        # The arguments lie just before the configuration, whose geometry the same copy then fills.
        arguments_bytes = launch.entry.parameters.packed_size
        memory = ctypes.create_string_buffer(arguments_bytes + _CONFIG_BYTES)
        refilled = memoryview(memory).cast("B")[: arguments_bytes + GEOMETRY.size]
        config = driver.CUlaunchConfig(_ptr=ctypes.addressof(memory) + arguments_bytes)
        _set_attributes(config, pdl, launch.entry)
        config_pointer = ctypes.byref(memory, arguments_bytes)
        arguments_pointer = ctypes.byref(ctypes.c_void_p(ctypes.addressof(memory)))
        kernel = ctypes.c_void_p.from_param(int(function))
        # Unlike cuda.bindings, ctypes takes arguments that are converted once.
        launch_kernel = _libcuda().cuLaunchKernelEx
        get_context = driver.cuCtxGetCurrent
        context = self.context
        # The driver reads the memory with the GIL released, so no other thread may fill it meanwhile.
        lock = threading.Lock()
        acquire, release = lock.acquire, lock.release

        def run(packed: bytes, _owns_attributes: object = config) -> None:
            acquire()  # A `with` takes twice as long.
            try:
                refilled[:] = packed
                if get_context()[1] == context:
                    status = launch_kernel(config_pointer, kernel, arguments_pointer, None)
                else:
                    with self.current():
                        status = launch_kernel(config_pointer, kernel, arguments_pointer, None)
            finally:
                release()
            if status:
                checked((driver.CUresult(status),))

        return run

    def _require_residency(self, function: Any, launch: Launch) -> None:
        """Blocks that wait for others that have no room to start would wait until the team's timeout."""
        threads = math.prod(launch.dimensions[3:])
        key = int(function), threads, launch.shared_bytes
        if key not in self._occupancy:
            with self.current():
                answer = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, launch.shared_bytes)
            self._occupancy[key] = checked(answer)
        if self._occupancy[key] < launch.needs_resident:
            raise UnsupportedError(
                f"this configuration needs {launch.needs_resident} of its blocks on a multiprocessor at once, "
                f"and {self.target.name} holds {self._occupancy[key]}; choose another"
            )

    def free_bytes(self) -> int:
        with self.current():
            return int(checked(driver.cuMemGetInfo())[0])

    def allocate(self, nbytes: int) -> Buffer:
        with self.current():
            status, address = driver.cuMemAlloc(max(nbytes, 1))
        if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise TooLargeError(f"{self.target.name} has no room for {nbytes:,} bytes")
        buffer = Buffer(int(checked((status, address))))
        weakref.finalize(buffer, self._free, buffer.address).atexit = False
        return buffer

    def allocate_on_host(self, nbytes: int) -> Buffer:
        with self.current():
            buffer = Buffer(int(checked(driver.cuMemHostAlloc(nbytes, driver.CU_MEMHOSTALLOC_DEVICEMAP))))
        weakref.finalize(buffer, self._free, buffer.address, driver.cuMemFreeHost).atexit = False
        return buffer

    @contextmanager
    def scratch(self, nbytes: int, stream: int) -> Iterator[int]:
        with self.current():
            address = checked(driver.cuMemAllocAsync(nbytes, stream))
        try:
            yield int(address)
        finally:
            with self.current():
                checked(driver.cuMemFreeAsync(address, stream))

    def _free(self, address: int, free: Callable[[int], Any] = driver.cuMemFree) -> None:
        # Unchecked: after a fault the context is gone, and its memory with it.
        if not driver.cuCtxPushCurrent(self.context)[0]:
            free(address)
            driver.cuCtxPopCurrent()

    def copy(self, to: int, source: int, nbytes: int) -> None:
        if nbytes:
            with self.current():
                checked(driver.cuMemcpy(to, source, nbytes))
                checked(driver.cuStreamSynchronize(0))

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        with self.current():
            checked(driver.cuMemsetD8(address, byte, nbytes))
            checked(driver.cuStreamSynchronize(0))

    def synchronize(self) -> None:
        with self.current():
            checked(driver.cuCtxSynchronize())

    def wait_for(self, stream: int) -> None:
        with self.current():
            checked(driver.cuStreamSynchronize(stream))

    def is_capturing(self, stream: int) -> bool:
        if not stream:
            return False
        with self.current():
            return bool(checked(driver.cuStreamIsCapturing(stream)))

    def record(self, stream: int) -> "Event":
        return Event(self, stream)

    @contextmanager
    def graph(self, stream: int, enqueue: Callable[[], object]) -> Iterator["Graph"]:
        """Captures what `enqueue` puts on `stream`."""
        with self.current(), ExitStack() as owned:
            checked(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                enqueue()
            finally:
                status, graph = driver.cuStreamEndCapture(stream)
                if not status:
                    owned.callback(driver.cuGraphDestroy, graph)
            checked((status,))
            executable = checked(driver.cuGraphInstantiate(graph, 0))
            owned.callback(driver.cuGraphExecDestroy, executable)
            _, nodes = checked(driver.cuGraphGetNodes(graph))
            yield Graph(executable, stream, is_empty=not nodes)


@dataclass(frozen=True)
class Graph:
    """Calling it replays it."""

    executable: Any
    stream: int
    is_empty: bool

    def __call__(self) -> None:
        checked(driver.cuGraphLaunch(self.executable, self.stream))


class Event:
    """The point that a stream has been filled to."""

    def __init__(self, gpu: Gpu, stream: int) -> None:
        flags = driver.CUevent_flags.CU_EVENT_BLOCKING_SYNC | driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self.gpu = gpu
        with gpu.current():
            self.handle = checked(driver.cuEventCreate(flags))
            weakref.finalize(self, driver.cuEventDestroy, self.handle).atexit = False
        self.move(stream)

    def move(self, stream: int) -> "Event":
        """To where this stream has been filled to now."""
        with self.gpu.current():
            checked(driver.cuEventRecord(self.handle, stream))
        return self

    def hold_back(self, stream: int) -> None:
        with self.gpu.current():
            checked(driver.cuStreamWaitEvent(stream, self.handle, 0))

    def wait(self) -> None:
        with self.gpu.current():
            checked(driver.cuEventSynchronize(self.handle))


@cache
def _libcuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _set_attributes(config: Any, pdl: bool, entry: Entry) -> None:
    attributes = []
    if pdl:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        attributes.append(attribute)
    if entry.cluster > 1:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        attribute.value.clusterDim.x = entry.cluster if entry.cluster_axis == 0 else 1
        attribute.value.clusterDim.y = entry.cluster if entry.cluster_axis == 1 else 1
        attribute.value.clusterDim.z = 1
        attributes.append(attribute)
    if attributes:
        config.attrs = attributes
        config.numAttrs = len(attributes)
