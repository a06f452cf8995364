"""A quick slice of the fuzzer."""

from fuzzer import FUZZED, Tally, try_sequence


def test_accepted_steps_keep_the_result():
    tally = Tally()
    for seed in range(100):
        try_sequence(seed, tally)
    assert [name for name in FUZZED if not tally.accepted[name]] == []
