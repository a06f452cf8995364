"""The header of a library: all that its users see of it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from importlib.resources import files

from treadle.runtime.program import Routine, ValueSpec

FIRST_LINE = "/* Written by Treadle, with the library of the same name. */\n"
EXPORTS = "run", "set_num_threads", "input_names", "output_names", "state_*"
"""Each follows the library's prefix and an underscore."""


def prefix_of(stem: str) -> str:
    """What the C names of a library start with, from its file's name."""
    name = re.sub(r"\W", "_", stem, flags=re.ASCII)
    return name if name[:1].isalpha() else f"model_{name}"


def string(text: str) -> str:
    """Any text as a literal, which can hold no trigraph, and cannot end a comment or a line."""
    escaped = re.sub(
        rb"[^\w !#-)./,:;<=>@\[\]{|}~+-]",
        lambda match: b"\\%03o" % match[0][0],
        text.encode(errors="backslashreplace"),
    )
    return f'"{escaped.decode()}"'


def header(prefix: str, entry: Routine) -> str:
    state = f"{prefix}_state *state, " if entry.state else ""
    sharing = ", each with a state of its own" if entry.state else ""
    return f"""{FIRST_LINE}
#ifndef TREADLE_{prefix}_H
#define TREADLE_{prefix}_H

#include <stdint.h>

{files(__package__).joinpath("dltensor.h").read_text("utf-8")}
#ifdef __cplusplus
extern "C" {{
#endif

{_described("inputs", entry.own_inputs)}
#define {prefix.upper()}_INPUTS {len(entry.own_inputs)}

{_described("outputs", entry.own_outputs)}
#define {prefix.upper()}_OUTPUTS {len(entry.own_outputs)}

/* The names, in those orders. A null ends each list. */
extern const char *const {prefix}_input_names[], *const {prefix}_output_names[];
{_state_functions(prefix) if state else ""}
/* Runs the model on an array of its inputs, which may have any strides and are only read.
 *
 * On success it returns null, and has filled `outputs` with new dense tensors: free each with its
 * deleter. Otherwise it leaves `outputs` alone and returns a message, which lasts until this
 * thread's next call. Any number of threads may call it at once{sharing}. */
const char *{prefix}_run({state}const DLTensor *inputs, DLManagedTensor **outputs);

/* Sets how many threads run a call, from 1 to 256. It returns null or a message. The default is
 * TREADLE_NUM_THREADS, or else the cores that the process may use. */
const char *{prefix}_set_num_threads(int threads);

#ifdef __cplusplus
}}
#endif
#endif
"""


def _state_functions(prefix: str) -> str:
    return f"""
/* The tensors that the model keeps from call to call. One thread at a time may use a state. */
typedef struct {prefix}_state {prefix}_state;

/* A state with the initial values, or null if there is no memory. */
{prefix}_state *{prefix}_state_new(void);
void {prefix}_state_reset({prefix}_state *state);
void {prefix}_state_free({prefix}_state *state);
"""


def _described(side: str, specs: Sequence[ValueSpec]) -> str:
    lines = [f"/* The {side}:"]
    for position, spec in enumerate(specs):
        extents = (string(n) if isinstance(n, str) and n != "?" else str(n) for n in spec.shape)
        lines.append(f" *   {position}  {string(spec.name)}  {spec.dtype}[{', '.join(extents)}]")
    return "\n".join([*lines, " */"])
