"""`tvm.tir.data_layout`: TVM's view of the layouts that TOPI uses."""

from collections.abc import Iterator, Sequence

from treadle import tir
from treadle.arith.facts import simplify
from treadle.dtype import DataType
from treadle.errors import BadTypeError
from treadle.te.topi import layout as topi
from treadle.tir import PrimExpr

_Numbers = Sequence[tir.ExprLike]


class Layout:
    """A sequence of the letters of its axes."""

    def __init__(self, layout_str: str, dtype: str = "int32") -> None:
        if dtype is None or not DataType(dtype).is_int:
            raise BadTypeError(f"a layout's indices are integers, not {dtype}")
        self.name, text = layout_str, "" if layout_str == "__undef__" else layout_str
        self.parsed = topi.Layout(text, "".join(filter(str.isupper, text)))
        self.axes = [self._axis(letter, dtype) for letter in self]

    def _axis(self, letter: str, dtype: str) -> tir.IterVar:
        is_whole = letter.isupper()
        extent = tir.Var(f"{letter}_shape", dtype) if is_whole else self.factor_of(letter)
        domain = tir.index(0, DataType(dtype)), tir.index(extent, DataType(dtype))
        return tir.IterVar(domain, tir.Var(letter, dtype), tir.IterVar.DataPar)

    def __len__(self) -> int:
        return len(self.parsed.axes)

    def __getitem__(self, index: int) -> str:
        return str(self.parsed.axes[index])

    def __iter__(self) -> Iterator[str]:
        return iter(self.parsed.axes)

    def index_of(self, axis: str) -> int:
        return self.parsed.axes.index(axis) if axis in self else -1

    def factor_of(self, axis: str) -> int:
        return self.parsed.blocks.get(axis.upper(), -1)


class BijectiveLayout:
    """Converts between two layouts of the same dimensions. A last block may be partly empty."""

    def __init__(self, src_layout: Layout, dst_layout: Layout) -> None:
        self.src_layout, self.dst_layout = src_layout, dst_layout

    def forward_index(self, index: _Numbers) -> list[PrimExpr]:
        return _index(self.src_layout.parsed, self.dst_layout.parsed, index)

    def backward_index(self, index: _Numbers) -> list[PrimExpr]:
        return _index(self.dst_layout.parsed, self.src_layout.parsed, index)

    def forward_shape(self, shape: _Numbers) -> list[PrimExpr]:
        return _shape(self.src_layout.parsed, self.dst_layout.parsed, shape)

    def backward_shape(self, shape: _Numbers) -> list[PrimExpr]:
        return _shape(self.dst_layout.parsed, self.src_layout.parsed, shape)


def _index(old: topi.Layout, new: topi.Layout, index: _Numbers) -> list[PrimExpr]:
    old.require_rank(len(index), "index")
    return list(map(simplify, new.index(old.coordinates(list(map(tir.index, index))))))


def _shape(old: topi.Layout, new: topi.Layout, shape: _Numbers) -> list[PrimExpr]:
    extents = old.extents(list(map(tir.index, shape)))
    return new.shape({name: n + (new.blocks.get(name, 1) - 1) for name, n in extents.items()})


layout = Layout


def bijective_layout(src_layout: str | Layout, dst_layout: str | Layout) -> BijectiveLayout | None:
    """None unless both have the same dimensions."""
    old, new = (Layout(x) if isinstance(x, str) else x for x in (src_layout, dst_layout))
    dimensions = set(filter(str.isupper, old))
    is_same = dimensions and dimensions == set(filter(str.isupper, new))
    return BijectiveLayout(old, new) if is_same else None
