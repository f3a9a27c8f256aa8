"""A new aggregator checks that an app's own loop sends what it has sent before."""

import pytest

from umbel.cluster.app.own_sends import OwnSends
from umbel.errors import RunError

ONE, TWO, THREE = "1" * 64, "2" * 64, "3" * 64


def test_successor_may_send_something_new_only_after_all_that_was_sent_before():
    first = OwnSends()
    assert [first.add([content]) for content in (ONE, ONE, TWO)] == [True, False, True]
    successor = OwnSends(first.digests)
    assert not successor.add([ONE])
    with pytest.raises(RunError, match="sends other messages than before"):
        successor.add([THREE])
    assert (successor.add([TWO]), successor.add([THREE])) == (False, True)


def test_successor_stops_where_the_record_of_sends_ends():
    first, contents = OwnSends(), [f"{number:016}" for number in range(1002)]
    assert sum(first.add([content]) for content in contents) == 1001
    successor = OwnSends(first.digests)
    assert not successor.add(contents[:1000])
    with pytest.raises(RunError):
        successor.add([contents[1000]])
