"""A quick slice of the fuzzer."""

import pytest
from fuzzer import FUZZED, Tally, try_sequence


def test_accepted_steps_keep_the_result():
    tally = Tally()
    for seed in range(100):
        try_sequence(seed, tally)
    assert [name for name in FUZZED if not tally.accepted[name]] == []


RARE = [1331, 8169, 8285, 8378, 9000, 9106, 9392, 9654, 9709, 9968, 10525, 11542]
RARE += [14562, 15164, 15970, 18698]


@pytest.mark.parametrize("seed", RARE)
def test_rare_sequences_keep_the_result(seed):
    """Copies in an init or a carrying loop, empty sums in ragged tiles, and narrowed domains."""
    try_sequence(seed, Tally())
