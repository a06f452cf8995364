"""A quick slice of the fuzzer of GPU schedules."""

from gpu_fuzzer import try_schedule


def test_accepted_schedules_keep_the_result(gpu):
    outcomes = [try_schedule(seed, gpu.type) for seed in range(12)]
    assert outcomes.count("ran") >= 5


def test_a_sum_that_threads_share_may_be_empty_or_ragged(gpu):
    assert {try_schedule(seed, gpu.type) for seed in (242, 587, 1575, 2669)} == {"ran"}


def test_a_vectorised_loop_around_threads_runs_serially(gpu):
    assert {try_schedule(seed, gpu.type) for seed in (3221, 3488)} == {"ran"}


def test_what_no_gpu_can_run_is_refused(gpu):
    """One axis inside itself, blocks that wait, a shared sum with no init, another's registers."""
    seeds = 37, 74, 113, 272, 529, 3100, 5359
    assert "ran" not in [try_schedule(seed, gpu.type) for seed in seeds]
