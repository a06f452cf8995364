"""Makes modules of the operator table's rows, and checks their results in float64."""

import numpy as np

from treadle import relax, tir

ROWS_PER_MODULE = 20
IS_CONSTANT = {
    "static": lambda position: False,
    "symbolic": lambda position: False,
    "constant": lambda position: True,
    "first-constant": lambda position: position == 0,
    "rest-constant": lambda position: position > 0,
}
"""For each way of building a row, which of its operands are constants and not fed."""


def build_function(builder, name, rows, mode):
    """A function with the results of all rows. Equal extents share one symbolic size."""
    sizes, params, fed = {}, [], []

    def operand(row, position, array):
        if IS_CONSTANT[mode](position):
            return relax.const(array)
        shape = array.shape
        if mode == "symbolic":
            shape = [
                n if n in row.fixed else sizes.setdefault(n, tir.SizeVar(f"n{n}", "int64"))
                for n in shape
            ]
        params.append(relax.Var(f"x{len(params)}", relax.TensorStructInfo(shape, array.dtype)))
        fed.append(array)
        return params[-1]

    operands = [[operand(row, *given) for given in enumerate(row.operands)] for row in rows]
    with builder.function(name, params):
        with builder.dataflow():
            results = []
            for row, given in zip(rows, operands, strict=True):
                value = builder.emit(row.build(*given))
                fields = getattr(value.struct_info, "fields", None)
                results += [value[n] for n in range(len(fields))] if fields else [value]
            output = builder.emit_output(relax.Tuple(results))
        builder.emit_func_output(output)
    return fed


def module_of(rows, mode):
    """The module, and what it is fed."""
    builder = relax.BlockBuilder()
    fed = build_function(builder, "main", rows, mode)
    return builder.get(), fed


def check(rows, results):
    expected = [(row.name, value) for row in rows for value in row.expected()]
    results = results if isinstance(results, tuple) else (results,)
    for actual, (name, value) in zip(results, expected, strict=True):
        assert actual.shape == value.shape, name
        if actual.dtype.kind != "f":
            np.testing.assert_array_equal(actual, value, err_msg=name)
            continue
        with np.errstate(over="ignore"):
            rounded = value.astype(actual.dtype)
        slack = {"float16": 1e-3, "float32": 1e-5, "float64": 1e-13}[actual.dtype.name]
        np.testing.assert_allclose(actual, rounded, rtol=2 * slack, atol=slack, err_msg=name)
