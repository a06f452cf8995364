import gc

import pytest

from treadle.driver.garbage import rare_collections


@pytest.fixture(autouse=True)
def restored():
    usual = gc.get_threshold()
    yield
    gc.set_threshold(*usual)


@pytest.mark.parametrize("own", [0, 500, 10**7])
def test_scopes_that_overlap_leave_the_programs_threshold(own):
    gc.set_threshold(own, 7, 9)
    before, scopes = gc.get_threshold(), [rare_collections(), rare_collections()]
    for scope in scopes:
        scope.__enter__()
    assert (gc.get_threshold() != before) == (own == 500)
    for scope in scopes:
        scope.__exit__(None, None, None)
    assert gc.get_threshold() == before
