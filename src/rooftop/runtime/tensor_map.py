"""What Hopper's copy engine needs to know about a tensor: hopper.cuh's `TensorMap`."""

import ctypes
from typing import NamedTuple

from . import driver

SIZE = 128
_UINT16, _NOT_INTERLEAVED, _SWIZZLE_128, _FETCH_256_BYTES, _FILL_WITH_ZEROS = 1, 0, 3, 3, 0


class TensorMap(NamedTuple):
    """Describes a tensor of 16-bit elements to the copy engine.

    A box is `box_rows` rows of 64, swizzled in shared memory.
    """

    address: int  # must be mapped, even if no box reaches it
    sizes: tuple[int, int, int, int]  # the contiguous dimension first
    strides: tuple[int, int, int]  # of the others, in bytes: multiples of 16
    box_rows: int


def encode(description: TensorMap) -> bytes:
    """The thread needs a current context. The bindings would not align the map to 64 bytes."""
    buffer = ctypes.create_string_buffer(2 * SIZE)
    aligned = ctypes.addressof(buffer) + -ctypes.addressof(buffer) % SIZE
    status = driver.library().cuTensorMapEncodeTiled(
        ctypes.c_void_p(aligned),
        _UINT16,
        4,
        ctypes.c_void_p(description.address),
        (ctypes.c_uint64 * 4)(*description.sizes),
        (ctypes.c_uint64 * 3)(*description.strides),
        (ctypes.c_uint32 * 4)(64, description.box_rows, 1, 1),
        (ctypes.c_uint32 * 4)(1, 1, 1, 1),
        _NOT_INTERLEAVED,
        _SWIZZLE_128,
        _FETCH_256_BYTES,
        _FILL_WITH_ZEROS,
    )
    if status:
        raise RuntimeError(f"the driver refused {description} with error {status}")
    return ctypes.string_at(aligned, SIZE)
