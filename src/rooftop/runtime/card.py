"""One GPU: its facts, its memory, and a stream of our own on it."""

import contextlib
import functools
import os
import re
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_uint8, c_void_p
from pathlib import Path

import torch

from . import driver, tensor_map
from .compiler import Source, cubin
from .graph import Call, Graph
from .kernel import Kernel

DeviceLike = str | int | torch.device | None

OLDEST, HOPPER = (8, 0), (9, 0)
LEAST_SHARED_BYTES = 99 * 1024  # for a block, on any card from the oldest up
EARLY_GRAPHS = (12, 3)  # the first driver in whose graphs a kernel can start early
EVENT_WITHOUT_TIMING, NOT_READY = 2, 600  # of CUevent_flags, and of CUresult
MEMORY_INFO = Path("/proc/meminfo")

_spare_streams: dict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class Card:
    """The environment can make it pass for a lesser card, so that one GPU tests the paths of all.

    ROOFTOP_PORTABLE=1 takes Hopper's own instructions away. ROOFTOP_SHARED_BYTES and ROOFTOP_BLOCKS
    lower `shared_bytes` and `multiprocessors`. Its name then says so.
    """

    def __init__(self, device: torch.device) -> None:
        facts = torch.cuda.get_device_properties(device)
        self.device = device
        self.name: str = facts.name
        self.uuid = str(facts.uuid)
        self.capability: tuple[int, int] = facts.major, facts.minor
        self.l2_bytes = self.attribute("L2_CACHE_SIZE")
        shared_bytes = self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.shared_bytes = _lowered(shared_bytes, "ROOFTOP_SHARED_BYTES", LEAST_SHARED_BYTES)
        self.all_multiprocessors: int = facts.multi_processor_count
        self.multiprocessors = _lowered(self.all_multiprocessors, "ROOFTOP_BLOCKS", least=1)
        self.is_forced_portable = _is_set("ROOFTOP_PORTABLE")
        # No bulk copies, clusters or wgmma. Without the "a", the compiler itself rejects wgmma.
        self.is_portable = self.is_forced_portable or self.capability != HOPPER
        self.architecture = f"sm_{facts.major}{facts.minor}" + "a" * (not self.is_portable)
        restrictions = {
            "portable": self.is_forced_portable,
            f"{self.multiprocessors} blocks": self.multiprocessors < self.all_multiprocessors,
            f"{self.shared_bytes} shared bytes": self.shared_bytes < shared_bytes,
        }
        if held := [words for words, holds in restrictions.items() if holds]:
            self.name += f" ({', '.join(held)})"  # so that no figure passes for the real card's
        self._cubin = functools.cache(functools.partial(cubin, architecture=self.architecture))
        self._kernels: dict[tuple[Source, str], Kernel] = {}
        self._branches: dict[int, torch.cuda.Stream] = {}

    def attribute(self, name: str) -> int:
        """Returns one of the driver's CU_DEVICE_ATTRIBUTE_ values."""
        which = getattr(driver.api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        device = driver.call("cuDeviceGet", self.device.index)
        return int(driver.call("cuDeviceGetAttribute", which, device))

    @functools.cached_property  # the engine asks for each phase
    def memory_bandwidth(self) -> float:
        """This is the nominal one, in bytes a second."""
        transfers = 2e3 * self.attribute("MEMORY_CLOCK_RATE")
        return transfers * self.attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8

    @property
    def cuda_version(self) -> tuple[int, int]:
        """The driver supports CUDA up to this version."""
        major, rest = divmod(driver.call("cuDriverGetVersion"), 1000)
        return major, rest // 10

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        """PyTorch hands each of its own out again and again, even to capture graphs on.

        Ours are reused and never destroyed, since its allocators remember them.
        """
        spare = _spare_streams[self.device]
        stream = spare.pop() if spare else self._new_stream()
        weakref.finalize(self, spare.append, stream)
        return stream

    def _new_stream(self) -> torch.cuda.Stream:
        driver.call("cuCtxSetCurrent", driver.primary_context(self.device.index))
        flags = driver.api().CUstream_flags.CU_STREAM_NON_BLOCKING
        with beside_captures(self.device):
            handle = int(driver.call("cuStreamCreate", int(flags)))
        return torch.cuda.ExternalStream(handle, self.device)

    @contextlib.contextmanager
    def forked(self) -> Iterator[tuple[int, int]]:
        """Gives the caller's stream, and a second that branches off it and then rejoins it.

        Each caller's stream has a branch of its own, so that its capture draws in no other's work.
        """
        trunk = torch.cuda.current_stream(self.device)
        if (branch := self._branches.get(trunk.cuda_stream)) is None:
            branch = self._branches[trunk.cuda_stream] = self._new_stream()
        branch.wait_stream(trunk)
        try:
            yield trunk.cuda_stream, branch.cuda_stream
        finally:
            trunk.wait_stream(branch)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Sends this thread's work to our stream, where nobody else's waits behind it."""
        with (
            torch.cuda.device(self.device),
            beside_captures(self.device),
            torch.cuda.stream(self._stream),
        ):
            yield

    def is_idle(self) -> bool:
        return self._stream.query()

    def mark(self) -> "Mark":
        return Mark(self._bound_stream())

    def copy(self, target: int, source: int, size: int) -> None:
        """Queues a copy between addresses on the card or in `host_memory`, and keeps the GIL."""
        given = c_void_p(target), c_void_p(source), c_size_t(size), self._bound_stream()
        driver.call_directly("cuMemcpyAsync", *given)

    def synchronize(self) -> None:
        self._stream.synchronize()

    def wait_for_current_stream(self) -> None:
        """Ours does not wait for the caller's by itself."""
        torch.cuda.current_stream(self.device).synchronize()

    def host_memory(self, size: int) -> torch.Tensor:
        """Returns zeroed bytes that kernels can read and write at the same address."""
        return torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def large_host_memory(self, size: int) -> torch.Tensor:
        """Pins just so many bytes. PyTorch would round up to a power of two, and keep them."""
        driver.call("cuCtxSetCurrent", driver.primary_context(self.device.index))
        address = int(driver.call("cuMemHostAlloc", size, 0))
        memory = (c_uint8 * size).from_address(address)
        weakref.finalize(memory, _free_host_memory, address, self.device.index).atexit = False
        return torch.frombuffer(memory, dtype=torch.uint8)

    def free_bytes(self) -> int:
        spare = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        if self.attribute("INTEGRATED"):  # where the driver counts the page cache as used
            (kilobytes,) = re.findall(r"^MemAvailable: +(\d+)", MEMORY_INFO.read_text(), re.M)
            return 1024 * int(kilobytes) + spare
        return torch.cuda.mem_get_info(self.device)[0] + spare

    def compile(self, sources: Iterable[Source]) -> None:
        """Compiles several sources at a time, so that no later `kernel` waits for the compiler."""
        with ThreadPoolExecutor() as threads:
            list(threads.map(self._cubin, sources))

    def kernel(self, source: Source, name: str) -> Kernel:
        """The kernel stays loaded for as long as this object lives."""
        if (found := self._kernels.get((source, name))) is None:
            found = Kernel(self._cubin(source), name, self.device.index, self.shared_bytes)
            self._kernels[source, name] = found
        return found

    def graph(self, calls: Sequence[Call]) -> Graph:
        early = not self.is_portable and self.cuda_version >= EARLY_GRAPHS
        return Graph(calls, self.device.index, early)

    def encode(self, description: tensor_map.TensorMap) -> bytes:
        """The card must be the current one."""
        driver.call("cuCtxSetCurrent", driver.primary_context(self.device.index))
        return tensor_map.encode(description)

    def _bound_stream(self) -> c_void_p:
        context = driver.primary_context(self.device.index)
        driver.call_directly("cuCtxSetCurrent", c_void_p(int(context)))
        return c_void_p(self._stream.cuda_stream)


class Mark:
    """A mark lies behind all that was queued when it was made. Its calls keep the GIL."""

    def __init__(self, stream: c_void_p) -> None:
        self._event = c_void_p()
        driver.call_directly("cuEventCreate", byref(self._event), EVENT_WITHOUT_TIMING)
        driver.call_directly("cuEventRecord", self._event, stream)

    def is_passed(self) -> bool:
        """Once it is, the host sees all that the card wrote before."""
        if (status := driver.library().cuEventQuery(self._event)) not in (0, NOT_READY):
            raise RuntimeError(f"the card's work failed with {driver.api().CUresult(status).name}")
        return not status

    def __del__(self) -> None:
        if self._event:
            driver.library().cuEventDestroy_v2(self._event)


def _free_host_memory(address: int, device: int) -> None:
    """Any thread may drop the last reference, even one that has no context."""
    driver.call("cuCtxPushCurrent", driver.primary_context(device))
    driver.destroy("cuMemFreeHost", address)
    driver.call("cuCtxPopCurrent")


def kernel_obstacle(gpu: torch.device) -> str | None:
    """Says why Rooftop's kernels cannot run on a GPU, if they cannot."""
    if torch.version.hip or torch.cuda.get_device_capability(gpu) < OLDEST:
        name = torch.cuda.get_device_name(gpu)
        return f"Rooftop's kernels need an NVIDIA GPU of 8.0 or later, not {name}"
    return None if driver.has_bindings() else driver.NO_BINDINGS


def require_kernels(gpu: torch.device) -> None:
    if obstacle := kernel_obstacle(gpu):
        raise RuntimeError(obstacle)


@contextlib.contextmanager
def beside_captures(device: torch.device) -> Iterator[None]:
    """Lets this thread wait and allocate while another captures a CUDA graph.

    By default the driver takes that for a mistake, and fails both the call and the capture.
    """
    if device.type != "cuda" or torch.version.hip or not driver.has_bindings():
        yield
        return
    relaxed = driver.api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    before = driver.call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        driver.call("cuThreadExchangeStreamCaptureMode", before)


def _is_set(variable: str) -> bool:
    text = os.environ.get(variable) or "0"
    if text not in ("0", "1"):
        raise ValueError(f"{variable} must be 0 or 1, not {text!r}")
    return text == "1"


def _lowered(real: int, variable: str, least: int) -> int:
    if not (text := os.environ.get(variable)):
        return real
    if not text.isdecimal() or int(text) < least:
        raise ValueError(f"{variable} must be a whole number of at least {least}, not {text!r}")
    return min(real, int(text))


@functools.cache
def shared_card(index: int) -> Card:
    return Card(torch.device("cuda", index))


def resolve_device(device: DeviceLike) -> torch.device:
    """Returns the CPU, or a GPU that exists with its index. None is the current GPU, if any."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    if chosen.type == "cpu":
        return chosen
    if not 0 <= (chosen.index or 0) < (count := torch.cuda.device_count()):
        raise ValueError(f"device {device!r} does not exist: PyTorch sees {count} CUDA GPUs")
    return chosen if chosen.index is not None else torch.device("cuda", torch.cuda.current_device())
