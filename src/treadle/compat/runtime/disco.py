"""`tvm.runtime.disco`."""

from treadle.runtime.distributed.session import (
    DModule,
    DPackedFunc,
    DRef,
    ProcessSession,
    Session,
    SocketSession,
    ThreadedSession,
)
