"""`tvm.ir.diagnostics`."""

from treadle.ir.diagnostics import Diagnostic, DiagnosticContext, override_renderer
