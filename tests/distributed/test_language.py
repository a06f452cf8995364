"""A language model and its cache, split over real ranks."""

import json

import numpy as np
import torch

SCRIPT = """
import json, sys, numpy as np, treadle
lm = treadle.LanguageModel(sys.argv[1], mesh=2, shard="auto", cache=False)
lm.save(sys.argv[2])
lm, sequence = (again := treadle.load(sys.argv[2])), again.sequence()
logits = [sequence.feed(piece, all_logits=True) for piece in ([*range(3, 40)], [7], [9, 11])]
drawn = lm.generate([5], temperature=2.0, max_new_tokens=8)
found = np.concatenate(logits).tolist(), lm._decoder.page_bytes, drawn
from mpi4py import MPI
json.dump(found, open(f"{sys.argv[2]}.{MPI.COMM_WORLD.rank}", "w"))
"""


def test_two_ranks_each_hold_half_of_the_heads(mpiexec, checkpoint, tmp_path):

    done = mpiexec(2, SCRIPT, checkpoint.folder, tmp_path / "model")
    assert done.returncode == 0, done.stderr
    first, second = (json.loads((tmp_path / f"model.{rank}").read_text()) for rank in (0, 1))
    assert first == second
    original = checkpoint.model
    with torch.no_grad():
        expected = original(torch.tensor([[*range(3, 40), 7, 9, 11]])).logits[0].numpy()
    np.testing.assert_allclose(first[0], expected, rtol=0, atol=1e-4 * np.abs(expected).max())
    config = original.config
    heads = config.num_hidden_layers * config.num_key_value_heads // 2
    assert first[1] == heads * 64 * (config.head_dim + max(config.head_dim, 16)) * 4
