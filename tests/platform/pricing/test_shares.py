"""One cap among several jobs."""

from hypothesis import given
from hypothesis import strategies as st

from millpond_platform.pricing.shares import Need, shared_out

amounts = st.integers(0, 10**12) | st.integers(0, 20)
needs = st.lists(st.tuples(amounts, amounts, amounts).map(sorted), min_size=1, max_size=8)


@given(needs, amounts, st.data())
def test_money_is_neither_made_nor_lost_and_no_job_is_starved(levels, cap, data):
    going = [Need(*one) for one in levels]
    caps, billed = shared_out(cap, going), 0
    while going:
        assert billed + sum(caps) == cap
        for level in zip(*going, strict=True):
            if not billed and len(going) == len(levels) and sum(level) <= cap:
                assert all(own >= wanted for own, wanted in zip(caps, level, strict=True))
        going.pop(ended := data.draw(st.integers(0, len(going) - 1)))
        own = caps.pop(ended)
        billed += (spent := data.draw(st.integers(0, own)))
        before, caps = caps, shared_out(own - spent, going, caps) if going else []
        assert all(now >= then for now, then in zip(caps, before, strict=True))
    assert billed <= cap


def test_what_is_left_goes_first_to_the_job_that_would_stop_early():
    short, long = Need(10, 20, 40), Need(10, 100, 200)
    assert shared_out(120, [short, long]) == [20, 100]
    assert shared_out(30, [short, long], held=[40, 60]) == [40, 90]
    assert shared_out(480, [short, long]) == [80, 400]
