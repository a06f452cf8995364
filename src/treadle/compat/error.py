"""`tvm.error` and `tvm.base`."""

from treadle.errors import DiagnosticError, InternalError
from treadle.errors import Error as TVMError
from treadle.errors import UnsupportedError as OpNotImplemented

_RUNTIME_ONLY = False

OpError = OpAttributeInvalid = OpAttributeRequired = TVMError
OpAttributeUnImplemented = OpNotImplemented
