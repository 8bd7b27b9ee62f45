import ctypes
import shutil
import subprocess

import pytest

from rooftop.runtime.structs import read_struct

HEADER = """
#define __device__
using u8 = unsigned char;
using u16 = unsigned short;
constexpr int COUNT = 3;
struct Inner {
  u8 a;  // struct Outer { int not_this; };
  const float* b;
  u16 c, d[2];

  __device__ int method() const { if (a) { return 1; } return a; }
  int after;
};

struct Outer {
  u8 first;
  Inner inner[COUNT][2];
  float last;
};
"""


@pytest.fixture
def file(tmp_path):
    (file := tmp_path / "structs.cu").write_text(HEADER)
    return file


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_a_compiler_agrees_on_every_offset(file):
    inner = read_struct(file, "Inner")
    checks = []
    for struct in inner, read_struct(file, "Outer", inner, COUNT=3):
        checks.append(f"sizeof({struct.__name__}) == {ctypes.sizeof(struct)}")
        for name, _ in struct._fields_:
            offset = getattr(struct, name).offset
            checks.append(f"__builtin_offsetof({struct.__name__}, {name}) == {offset}")
    assert len(checks) == 10
    text = HEADER + "".join(f"static_assert({check});" for check in checks)
    subprocess.run(["g++", "-xc++", "-fsyntax-only", "-"], input=text, text=True, check=True)


def test_a_misspelt_field_is_an_error(file):
    inner = read_struct(file, "Inner")
    for misspell in (lambda: inner(e=1), lambda: inner().bytes_with(e=1), lambda: inner().e):
        with pytest.raises(AttributeError, match="'e'"):
            misspell()
    assert inner(a=7).bytes_with(c=9) == bytes(inner(a=7, c=9))


@pytest.mark.parametrize(
    "field",
    ["double x", "int x = 1", "int* x, y", "int x[OTHER]", "alignas(16) int x", "int x : 3"],
)
def test_what_cannot_be_read_is_refused(field, file):
    file.write_text(f"struct Odd {{\n  {field};\n}};")
    with pytest.raises(ValueError, match=r"cannot read .* of Odd"):
        read_struct(file, "Odd")
