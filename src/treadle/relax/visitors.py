"""PyExprVisitor and PyExprMutator: bases with one method to override for each kind of node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treadle.ir.expr import GlobalVar, Op
from treadle.ir.module import IRModule
from treadle.ir.span import Span
from treadle.relax import expr as ex
from treadle.relax.expr import Binding, BindingBlock, Expr, Id, SeqExpr, Var
from treadle.relax.functor import Mutator
from treadle.relax.struct_info import StructInfo

_METHODS: dict[type, str] = {
    ex.Constant: "visit_constant_",
    ex.Tuple: "visit_tuple_",
    ex.Var: "visit_var_",
    ex.DataflowVar: "visit_dataflow_var_",
    ex.ShapeExpr: "visit_shape_expr_",
    ex.ExternFunc: "visit_extern_func_",
    GlobalVar: "visit_global_var_",
    ex.Function: "visit_function_",
    ex.Call: "visit_call_",
    ex.SeqExpr: "visit_seq_expr_",
    ex.If: "visit_if_",
    Op: "visit_op_",
    ex.TupleGetItem: "visit_tuple_getitem_",
    ex.PrimValue: "visit_prim_value_",
    ex.StringImm: "visit_string_imm_",
    ex.DataTypeImm: "visit_data_type_imm_",
    ex.VarBinding: "visit_var_binding_",
    ex.MatchCast: "visit_match_cast_",
    ex.BindingBlock: "visit_binding_block_",
    ex.DataflowBlock: "visit_dataflow_block_",
}


class _Dispatcher:
    """Sends each node to its method. Those that a class lacks do what `_visit_parts` does."""

    def __init_subclass__(cls) -> None:
        for name in _METHODS.values():
            if not hasattr(cls, name):
                setattr(cls, name, vars(cls)["_visit_parts"])

    def _dispatch(self, visited: Any) -> Any:
        # A PrimFunc is an expression too, but has nothing of Relax inside.
        name = _METHODS.get(type(visited))
        return visited if name is None else getattr(self, name)(visited)

    def visit_binding(self, binding: Binding) -> None:
        self._dispatch(binding)

    def visit_binding_block(self, block: BindingBlock) -> Any:
        return self._dispatch(block)

    def visit_var_def(self, var: Var) -> Any:
        is_local = isinstance(var, ex.DataflowVar)
        return self.visit_dataflow_var_def_(var) if is_local else self.visit_var_def_(var)

    def visit_var_def_(self, var: Var) -> Any:
        return var

    def visit_dataflow_var_def_(self, var: Var) -> Any:
        return var

    def visit_span(self, span: Span) -> Any:
        return span


class PyExprVisitor(_Dispatcher):
    """Visits every occurrence of a node, in the order of evaluation."""

    def visit_expr(self, expr: Expr) -> None:
        self._dispatch(expr)

    def _visit_parts(self, visited: Expr | Binding | BindingBlock) -> None:
        match visited:
            case ex.Function():
                for param in visited.params:
                    self.visit_var_def(param)
                self.visit_expr(visited.body)
            case SeqExpr():
                for block in visited.blocks:
                    self.visit_binding_block(block)
                self.visit_expr(visited.body)
            case BindingBlock():
                for binding in visited.bindings:
                    self.visit_binding(binding)
            case Binding():
                self.visit_expr(visited.value)
                self.visit_var_def(visited.var)
            case _:
                for child in visited.children():
                    if isinstance(child, Expr):
                        self.visit_expr(child)
        if visited.span is not None:
            self.visit_span(visited.span)


class PyExprMutator(_Dispatcher, Mutator):
    """Rebuilds a program from what its methods return. `builder_` emits further bindings."""

    def __init__(self, mod: IRModule | None = None) -> None:
        super().__init__(mod)
        self._by_id: dict[Id, Var] = {}

    def __getattr__(self, name: str) -> Any:
        # Subclasses that were written for TVM need not call `__init__`.
        if name not in ("builder", "remap", "sizes", "_recursive", "_by_id"):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        PyExprMutator.__init__(self)
        return getattr(self, name)

    @property
    def builder_(self) -> Any:
        return self.builder

    def visit_expr(self, expr: Expr) -> Expr:
        return self.builder.normalize(self._dispatch(expr))

    def visit_expr_post_order(self, expr: Expr) -> Expr:
        """Visit the parts of `expr`, but do not call its own method."""
        return self.builder.normalize(self._visit_parts(expr))

    def _visit_parts(self, visited: Any) -> Any:
        match visited:
            case Var():
                return self._by_id.get(visited.vid, visited)
            case SeqExpr():
                return super().visit_body(visited)
            case BindingBlock():
                return super().visit_block(visited)
            case Binding():
                self.rebind(visited, self.visit_expr(visited.value))
                return None
        return super().visit_expr(visited)

    def visit_body(self, body: SeqExpr, params: Sequence[Var] = ()) -> SeqExpr:
        self.builder.begin_scope(params)
        visited = self.visit_expr(body)
        self.builder.end_scope()
        return visited if isinstance(visited, SeqExpr) else super().visit_body(SeqExpr([], visited))

    def visit_block(self, block: BindingBlock) -> BindingBlock:
        visited: BindingBlock = self.visit_binding_block(block)
        return visited

    def visit_definition(self, var: Var, info: StructInfo | None = None) -> Var:
        renewed: Var = self.visit_var_def(var)
        renewed = self.with_struct_info(
            renewed, info or self.visit_struct_info(renewed.struct_info)
        )
        if renewed is not var:
            self.set_var_remap(var.vid, renewed)
        return renewed

    def set_var_remap(self, vid: Id, var: Var) -> None:
        """Replace later uses of the variable with this `vid`."""
        self._by_id[vid] = var

    def get_var_remap(self, vid: Id) -> Var | None:
        return self._by_id.get(vid)

    def visit_with_new_scope(self, expr: Expr) -> Expr:
        """Visit `expr` as the body of a function or a branch."""
        return self.visit_body(expr if isinstance(expr, SeqExpr) else SeqExpr([], expr))

    def lookup_binding(self, var: Var) -> Expr | None:
        return self.builder.lookup_binding(var)

    def with_struct_info(self, var: Var, struct_info: StructInfo) -> Var:
        """The same variable, with this struct info."""
        if var.struct_info_ == struct_info:
            return var
        return type(var)(var.vid, struct_info, var.span)


def post_order_visit(expr: Expr, fvisit: Callable[[Expr], object]) -> None:
    """Call `fvisit` on each expression, after those inside it."""

    class PostOrder(PyExprVisitor):
        def visit_expr(self, expr: Expr) -> None:
            super().visit_expr(expr)
            fvisit(expr)

    PostOrder().visit_expr(expr)
