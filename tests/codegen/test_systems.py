"""The object code for Windows and for macOS, as far as any system can check it."""

import ctypes
import functools
import re
import struct

import numpy as np
import pytest
from tvm.script import tir as T

import treadle
import tvm
from treadle.backend import link
from treadle.runtime import host, native
from treadle.runtime.systems.triples import platform_of
from treadle.target import Cpu, Target
from tvm import te, tir

WINDOWS, INTEL_MAC, MAC = "x86_64-pc-windows-msvc", "x86_64-apple-darwin24.1.0", "arm64-apple-macos"
UNARY = """exp exp2 exp10 log log2 log10 log1p erf sin cos tan asin acos atan sinh cosh tanh asinh
    acosh atanh sqrt floor ceil trunc round nearbyint"""
C99 = """exp exp2 log log2 log10 log1p erf sin cos tan asin acos atan sinh cosh tanh asinh acosh
    atanh sqrt floor ceil trunc round nearbyint pow fmod atan2 fma"""
EVERYWHERE = {
    *(name + suffix for name in C99.split() for suffix in ("", "f")),
    *("hypot", "hypotf", "ldexp", "malloc", "free", "memcpy", "memset"),
}
LIBSYSTEM = {"__exp10", "__exp10f", "__sincos_stret", "__sincosf_stret", "bzero", "__bzero"}
ROWS = np.arange(8 * 256, dtype="float32").reshape(8, 256)


def mathematics(dtype):
    x = te.placeholder((9,), dtype)

    def total(i):
        terms = [getattr(tir, name)(x[i]) for name in UNARY.split()]
        terms += [f(x[i], x[8 - i]) for f in (tir.power, tir.fmod, tir.atan2, tir.hypot)]
        return sum(terms, tir.ldexp(x[i], i.astype("int32")))

    return te.create_prim_func([x, te.compute((9,), total)])


@T.prim_func
def scratch(a: T.handle, rows: T.int64):
    """Each task has a frame of many pages and memory from the heap, and keeps many sums."""
    A = T.match_buffer(a, (rows, 256), "float32")
    for row in T.parallel(rows):
        stack = T.decl_buffer((40000,), "float32")
        heap = T.decl_buffer((rows * 256,), "float32")
        sums = T.decl_buffer((256,), "float32")
        for i in range(40000):
            stack[i] = A[row, i % 256]
        for i in T.vectorized(256):
            sums[i] = T.float32(0)
        for step in range(rows):
            for i in T.vectorized(256):
                sums[i] = sums[i] + stack[step % 150 * 256 + i]
                heap[step * 256 + i] = sums[i]
        for i in range(256):
            A[row, i] = heap[(rows - 1) * 256 + i]


@functools.cache
def built(triple):
    functions = {name: mathematics(name) for name in ("float16", "float32", "float64")}
    functions = {**functions, "scratch": scratch}
    mod = tvm.IRModule({name: f.with_attr("global_symbol", name) for name, f in functions.items()})
    return link(mod, Cpu.of(Target(f"llvm -mtriple={triple} -mcpu=generic")))


def elf_sections(code, kind):
    """The content of each section of this type, and of the section that it links to."""
    start, count = struct.unpack_from("<Q12xH", code, 40)
    rows = [struct.unpack_from("<4xI16xQQI", code, start + 64 * n) for n in range(count)]
    contents = [code[at : at + size] for _, at, size, _ in rows]
    return [(contents[n], contents[row[3]]) for n, row in enumerate(rows) if row[0] == kind]


def undefined_symbols(code):
    if code.startswith(b"\x7fELF"):
        [(table, names)] = elf_sections(code, 2)
        starts = [at for at, section in struct.iter_unpack("<I2xH16x", table) if at and not section]
    else:
        assert code.startswith(b"\xcf\xfa\xed\xfe")  # Mach-O, where C's names start with "_"
        at = 32
        while (command := struct.unpack_from("<6I", code, at))[0] != 2:
            at += command[1]
        table, names = code[command[2] :][: 16 * command[3]], code[command[4] :]
        starts = [at + 1 for at, kind in struct.iter_unpack("<IB11x", table) if kind == 1]
    return {names[at : names.index(0, at)].decode() for at in starts}


def c_imports(objects):
    return {x for code in objects for x in undefined_symbols(code) if not x.startswith("treadle")}


@pytest.mark.parametrize(
    ("triple", "own"), [(WINDOWS, {"__chkstk"}), (INTEL_MAC, LIBSYSTEM), (MAC, LIBSYSTEM)]
)
def test_kernels_import_only_what_the_system_exports(triple, own):
    assert {"malloc", "tanh"} <= c_imports(built(triple).objects) <= EVERYWHERE | own


@pytest.mark.only_on("win32")
def test_windows_binds_each_of_them_to_a_known_dll():
    assert EVERYWHERE | {"__chkstk"} <= native.system.c_symbols().keys()
    assert all(hasattr(ctypes.windll.kernel32, name) for name in c_imports([built(WINDOWS).pool]))


def test_code_for_windows_probes_its_stack_and_saves_the_callers_vectors():
    assembly = built(WINDOWS).render("s").decode()
    functions = re.findall(r"@function\n(.*?)\.Lfunc_end", assembly, re.S)
    assert any("__chkstk" in body for body in functions)
    assert any("%xmm15" in body for body in functions)
    for body in functions:
        assert all(int(size) < 4096 for size in re.findall(r"subq\t\$(\d+), %rsp", body))
        for register in set(re.findall(r"%xmm(?:[6-9]|1[0-5])\b", body)):
            first = next(line for line in body.splitlines() if register in line)
            assert re.match(rf"\tmov[au]p[sd]\t{register}, .*\(%r[sb]p\)", first)


def test_code_for_windows_may_be_loaded_anywhere():
    objects = *built(WINDOWS).objects, built(WINDOWS).pool
    tables = [table for code in objects for table, _ in elf_sections(code, 4)]
    kinds = {kind for table in tables for (kind,) in struct.iter_unpack("<8xI12x", table)}
    assert kinds == {1}  # R_X86_64_64


def mach_o_library(executable, exports, imports):
    """JITLink reads Mach-O on any system. Only on a Mac does the JIT add the underscores itself."""
    imports = {f"_{name}": address for name, address in imports.items()}
    return native.Library([*executable.objects, executable.pool], exports, imports)


@pytest.mark.only_on("linux")
def test_the_jit_links_the_objects_for_an_arm_mac():
    executable = built(MAC)
    far_away = dict.fromkeys(c_imports([*executable.objects, executable.pool]), 1 << 40)
    entries = [f"_{stretch.run}" for stretch in executable.stretches]
    assert len(set(map(mach_o_library(executable, entries, far_away).address, entries))) == 4


@pytest.mark.only_on("linux")
@pytest.mark.skipif(not host.triple().startswith("x86"), reason="the code is for x86-64")
def test_the_objects_for_an_intel_mac_run():
    """Its calling convention is Linux's, and these functions are in both C libraries."""
    executable = link(tvm.IRModule({"scratch": scratch}), Cpu(INTEL_MAC, "generic", frozenset()))
    names, c = c_imports([*executable.objects, executable.pool]), ctypes.CDLL(None)
    addresses = {name: ctypes.cast(c[name], ctypes.c_void_p).value for name in names}
    [symbol] = (x for x in undefined_symbols(executable.objects[0]) if x.startswith("treadle."))
    exports = [f"_{symbol}", "_treadle_pool_reset_v1", "_treadle_pool_resize_v1"]
    library = mach_o_library(executable, exports, addresses)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # since its worker never stops
    library.function(exports[1], None)()
    library.function(exports[2], None, ctypes.c_int64)(2)
    kernel = library.function(exports[0], ctypes.c_int32, *[ctypes.c_void_p] * 2, ctypes.c_int64)
    y = ROWS.copy()
    assert kernel(ctypes.byref(native.Fault()), y.ctypes.data, 8) == 0
    np.testing.assert_array_equal(y, 8 * ROWS)


def test_large_frames_and_the_heap_work_on_this_system():
    tvm.compile(scratch)(y := ROWS.copy(), 8)
    np.testing.assert_array_equal(y, 8 * ROWS)


@pytest.mark.parametrize(
    ("triple", "platform"),
    [
        ("x86_64-unknown-linux-gnu", ("x86_64", "Linux")),
        ("aarch64-linux-gnu", ("aarch64", "Linux")),
        (WINDOWS, ("x86_64", "Windows")),
        ("x86_64-w64-mingw32", ("x86_64", "Windows")),
        (INTEL_MAC, ("x86_64", "macOS")),
        ("aarch64-apple-darwin25.0.0", ("aarch64", "macOS")),
        (MAC, ("aarch64", "macOS")),
    ],
)
def test_a_triple_names_a_platform(triple, platform):
    assert platform_of(triple) == platform


@pytest.mark.parametrize(("triple", "here"), [(WINDOWS, INTEL_MAC), (INTEL_MAC, WINDOWS)])
def test_code_for_one_system_is_refused_by_another(triple, here, monkeypatch):
    monkeypatch.setattr(host, "triple", lambda: here)
    with pytest.raises(treadle.Error, match=f"compiled for {triple}, and cannot run on {here}"):
        built(triple).function("scratch")


def test_windows_on_arm_is_refused():
    with pytest.raises(treadle.Error, match="a Python for x64"):
        tvm.compile(scratch, "llvm -mtriple=aarch64-pc-windows-msvc")
