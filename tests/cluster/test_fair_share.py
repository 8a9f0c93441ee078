import pytest

from mapmill.cluster.fair_share import TURN_S, JobShare, must_yield, next_to_serve


def test_slots_go_equally_to_users_however_many_jobs_each_has():
    shares = [JobShare(owner, 0, wants=100) for owner in "aaab"]
    for now_s in range(1, 13):
        share = next_to_serve(shares)
        share.holds, share.served_s = share.holds + 1, now_s
    assert [share.holds for share in shares] == [2, 2, 2, 6]


@pytest.mark.parametrize(
    "ours, theirs, wants, held_for_s, yields",
    [
        (2, 0, 1, 0, True),
        (2, 1, 1, TURN_S, False),
        (1, 0, 1, 0, False),
        (1, 0, 1, TURN_S, True),
        (9, 0, 0, TURN_S, False),
    ],
)
@pytest.mark.parametrize("rival", ["a", "b"])
def test_when_a_slot_is_given_up(rival, ours, theirs, wants, held_for_s, yields):
    shares = [JobShare("a", 0, ours, 5), JobShare(rival, 0, theirs, wants)]
    assert must_yield(shares[0], held_for_s, shares) == yields
