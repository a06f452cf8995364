"""A library's callers each hold a state."""

import numpy as np
import pytest

import treadle


def test_states_grow_apart_and_outlast_a_failure(export, parse):
    source = parse("""(float[b, 1, 2] x, int64[1] pick, float[b, 1, 2] total, float[b, p, 2] past)
            => (float[] y, float[] all, float[] total_out, float[] present) {
        total_out = Add(total, x)
        present = Concat<axis = 1>(past, total_out)
        y = Gather<axis = 1>(present, pick)
        all = Identity(present)
    }""")
    model = treadle.compile(source, state="auto")
    library, random = export(model), np.random.default_rng(0)
    assert (library.inputs, library.outputs) == (["x", "pick"], ["y", "all"])
    callers = [(library.new_state(), model.instance(), batch) for batch in (1, 3)]
    for step in range(12):
        for state, twin, batch in callers:
            x = random.random((batch, 1, 2), np.float32)
            with pytest.raises(RuntimeError, match="99"):
                library(x if step else np.tile(x, (2, 1, 1)), np.int64([99]), state=state)
            np.testing.assert_equal(library(x, np.int64([0]), state=state), twin(x, np.int64([0])))
            if step == 9:
                library.on_state("reset", state)
                twin.state.reset()
    for state, _, _ in callers:
        library.on_state("free", state)


def test_a_buffer_starts_at_its_value_and_is_written_in_place(export):
    torch = pytest.importorskip("torch")

    class Counts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("counts", torch.arange(4))

        def forward(self, at):
            return self.counts.index_put_((at,), at, accumulate=True)

    library = export(treadle.compile(Counts(), (torch.tensor([0, 1]),)))
    state = library.new_state()
    assert library(np.int64([3, 3]), state=state)[0].tolist() == [0, 1, 2, 9]
    assert library(np.int64([1, 3]), state=state)[0].tolist() == [0, 2, 2, 12]
    library.on_state("free", state)
