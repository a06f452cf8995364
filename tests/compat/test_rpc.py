import numpy as np
import pytest

import treadle
import tvm
from tvm import rpc, te


def test_a_local_session_runs_what_was_uploaded(tmp_path):
    x = te.placeholder((4,))
    built = tvm.compile(te.create_prim_func([x, te.compute((4,), lambda i: x[i] + 1)]))
    built.export_library(path := tmp_path / "lib.tar")
    (remote := rpc.LocalSession()).upload(path)
    path.unlink()
    a, b = (tvm.runtime.tensor(np.ones(4, "float32"), remote.cpu()) for _ in "ab")
    remote.load_module("lib.tar")(a, b)
    assert b.numpy().tolist() == [2] * 4
    remote.upload(b"text", "note")
    assert remote.download("note") == b"text"
    with pytest.raises(treadle.Error, match="target"):
        remote.upload(b"text")
