"""Ranks generate one text between them."""

SCRIPT = """
import sys, treadle
from mpi4py import MPI
from treadle.runtime import artifact

lm = treadle.LanguageModel.of(artifact.read(sys.argv[1]), [2])  # each rank has all of it
texts = lm.generate(["the fox", "a dog"], temperature=5, eos_token_id=[], max_new_tokens=20)
first, second = MPI.COMM_WORLD.allgather(texts)
assert first == second and all(first)
"""


def test_ranks_draw_the_same_tokens_with_no_seed(checkpoint, mpiexec, tmp_path):
    checkpoint.lm.save(path := tmp_path / "lm.treadle")
    done = mpiexec(2, SCRIPT, path)
    assert (done.returncode, done.stderr) == (0, "")
