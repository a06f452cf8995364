import os
import subprocess

import numpy as np
import pytest

from treadle.driver.build import build
from treadle.driver.sharding import Sharding
from treadle.runtime.distributed import launch
from treadle.runtime.distributed.collectives import current_group
from treadle.runtime.distributed.session import ThreadedSession
from treadle.runtime.model import Model
from treadle.target import Target


@pytest.fixture(scope="session")
def mpiexec():
    """Runs a script on real ranks, which can import the modules of this folder."""

    def run(ranks, script, *arguments):
        path = os.pathsep.join([os.path.dirname(__file__), os.environ.get("PYTHONPATH", "")])
        return subprocess.run(
            launch.command(ranks, ["-c", script, *map(str, arguments)]),
            env={**os.environ, "PYTHONPATH": path, "MPIEXEC_TIMEOUT": "300"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )

    return run


@pytest.fixture(scope="session")
def on_threads():
    """Compiles each rank's program here and runs them as threads. Gives each rank's outputs."""

    def run(mod, inputs, mesh=None, shard=None):
        sharding = Sharding.of(mod, mesh, shard)
        ranks = range(np.prod(sharding.mesh.shape))
        models = [Model(build(sharding.for_rank(rank, Target("cpu")))) for rank in ranks]
        session = ThreadedSession(len(ranks))
        results = session.call_packed(lambda: models[current_group().rank](*inputs))
        return [results.debug_get_from_remote(rank) for rank in ranks]

    return run
