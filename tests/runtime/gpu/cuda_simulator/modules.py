"""Builds CUDA C for the CPU. A misaligned access traps, as it does on a GPU."""

import ctypes
import re
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from treadle.runtime.gpu.cuda_versions import Release
from treadle.target.gpu import capability

HERE = Path(__file__).parent
KERNEL = re.compile(r"__global__ void (?:__launch_bounds__\((\d+)\) )?(\w+)\((.*)\) \{")
ASSEMBLY = re.compile(r'asm(?: volatile)?\(((?:\s*"[^"]*")+)(.*?)\);', re.DOTALL)
OPERAND = re.compile(r'"[=+]?\w"\((.*?)\)(?=\s*(?:,\s*"|:|$))', re.DOTALL)
MOST_THREADS = 1024


class Image(NamedTuple):
    source: str
    arch: int
    release: Release
    is_ptx: bool


IMAGES = {}
"""What NVRTC has made, by its bytes."""


def remember(source, arch, binaries):
    release = Release.of_ptx(binaries["ptx"])
    for form, content in binaries.items():
        IMAGES[content] = Image(source, capability(arch), release, form == "ptx")


def built(source, *options, mode=ctypes.RTLD_LOCAL):
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", "-xc++", "-std=c++20", "-shared", "-fPIC", "-fno-strict-aliasing"]
        command += [f"-I{HERE}", *options, "-", "-o", path := f"{folder}/built.so"]
        subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(path, mode)


@cache
def library():
    """A later `dlopen` of NVIDIA's name finds this, since it is loaded under that name."""
    source = (HERE / "libcuda.cpp").read_text()
    return built(source, "-O1", "-Wl,-soname,libcuda.so.1", mode=ctypes.RTLD_GLOBAL)


@dataclass
class Kernel:
    entry: object
    parameters: list[str]
    most_threads: int
    waits: bool

    def run(self, words, shape):
        """Whether it ends well. `words` has the bytes of each argument."""
        table = (ctypes.c_char_p * len(words))(*words)
        run_grid = library().run_grid
        run_grid.restype = ctypes.c_bool
        return run_grid(self.entry, table, (ctypes.c_uint * 7)(*shape), self.waits)


@cache
def kernels_in(source):
    heads = list(KERNEL.finditer(source))
    entries = [
        f'extern "C" void enter_{head[2]}(void** at) {{ unpack({head[2]}, at); }}' for head in heads
    ]
    text = "\n".join(['#include "cuda.h"', ASSEMBLY.sub(_as_call, source), *entries])
    checks = "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"
    code, kernels = built(text, "-Wl,-Bsymbolic", *checks), {}
    for head in heads:
        bound, name, parameters = head.groups()
        body = source[head.end() : source.index("\n}", head.end())]
        kernels[name] = Kernel(
            code[f"enter_{name}"],
            parameters.split(", "),
            int(bound or MOST_THREADS),
            "__syncthreads" in body or "warp_" in body,
        )
    return kernels


def _as_call(assembly):
    """An instruction as a call of its function in `cuda.h`, on the operands as it orders them."""
    text, operands = "".join(assembly[1].split('"')[1::2]), OPERAND.findall(assembly[2])
    given = (operands[int(number)] for number in re.findall(r"%(\d+)", text))
    return f"ptx::{text.split()[0].replace('.', '_')}({', '.join(given)});"
