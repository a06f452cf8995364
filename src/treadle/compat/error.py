"""`tvm.error` and `tvm.base`."""

from treadle.errors import DiagnosticError, InternalError
from treadle.errors import Error as TVMError
from treadle.errors import UnsupportedError as OpNotImplemented

OpError = OpAttributeInvalid = OpAttributeRequired = TVMError
OpAttributeUnImplemented = OpNotImplemented
