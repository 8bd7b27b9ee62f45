"""A kernel's structures for the host, read from the one place that declares them: its own source.

A structure can be read if each field is a number, a pointer, another such structure, or an array
of one of these. Anything else raises.
"""

import ctypes
import re
from pathlib import Path
from typing import Any, Protocol

import torch

NUMBERS: dict[str, Any] = {
    "u8": ctypes.c_uint8,
    "u16": ctypes.c_uint16,
    "u32": ctypes.c_uint32,
    "u64": ctypes.c_uint64,
    "int": ctypes.c_int32,
    "float": ctypes.c_float,
}
DECLARATION = re.compile(r"(?:const )?(\w+)(\*?) (.+)", re.DOTALL)
DECLARATOR = re.compile(r"(\w+)((?:\[\w+\])*)")


class Struct(ctypes.Structure):
    """Reading or setting a field that the structure lacks raises an AttributeError."""

    __slots__ = ()

    def point_to(self, buffers: dict[str, torch.Tensor]) -> None:
        """Points each field at the buffer of its name, if there is one."""
        for name, *_ in self._fields_:
            if name in buffers:
                setattr(self, name, buffers[name].data_ptr())

    def bytes_with(self, **fields: object) -> bytes:
        """Returns the bytes of a copy in which these fields are set."""
        copy = type(self).from_buffer_copy(self)
        for name, value in fields.items():
            setattr(copy, name, value)
        return bytes(copy)


class Addressed(Protocol):
    def data_ptr(self) -> int: ...


def read_struct(file: Path, name: str, *inner: type[Struct], **lengths: int) -> type[Struct]:
    """`inner` are the structures within it, and `lengths` the constants that size its arrays."""
    text = re.sub(r"//.*", "", file.read_text("utf-8"))
    if not (body := re.search(rf"^struct {name} {{(.*?)^}};", text, re.M | re.S)):
        raise ValueError(f"{file.name} declares no struct {name}")
    types, fields = NUMBERS | {struct.__name__: struct for struct in inner}, []
    for statement in filter(None, map(str.strip, _without_methods(body[1]).split(";"))):
        try:
            fields += _fields(statement, types, lengths)
        except (KeyError, ValueError):
            raise ValueError(f"cannot read `{statement}` of {name} in {file.name}") from None
    return type(name, (Struct,), {"__slots__": (), "_fields_": fields})


def address(tensor: Addressed | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _without_methods(body: str) -> str:
    while (shorter := re.sub(r"{[^{}]*}", "@", body)) != body:
        body = shorter
    return re.sub(r"(template <|(static )?__device__)[^;@]*@", "", body)


def _fields(statement: str, types: dict[str, Any], lengths: dict[str, int]) -> list[Any]:
    base, star, declarators = _groups(DECLARATION, statement)
    if star and "," in declarators:  # C would make only the first a pointer
        raise ValueError
    fields = []
    for declarator in declarators.split(","):
        name, dimensions = _groups(DECLARATOR, declarator.strip())
        kind = ctypes.c_void_p if star else types[base]
        for length in reversed(re.findall(r"\w+", dimensions)):
            kind *= int(length) if length.isdecimal() else lengths[length]
        fields.append((name, kind))
    return fields


def _groups(pattern: re.Pattern[str], text: str) -> tuple[str, ...]:
    if not (found := pattern.fullmatch(text)):
        raise ValueError
    return found.groups()
