import pytest

from umbel.profiling.groups import LARGEST_GROUP, GroupSizes


def settle(seconds_for_a_step):
    groups = GroupSizes(sizes := {})
    groups.allow("train")
    for _ in range(40):
        size = sizes["train"]
        groups.learn("train", size, 10 * size, 10 * size * seconds_for_a_step(size))
    return groups, sizes


@pytest.mark.parametrize(
    ("cost", "best"),
    [(lambda n: 1 / n + n / 1024, 32), (lambda n: 1 / n, LARGEST_GROUP), (lambda n: n, 2)],
)
def test_size_settles_where_a_step_is_cheapest(cost, best):
    assert settle(cost)[1] == {"train": best}


def test_size_that_ran_out_of_memory_is_not_tried_again():
    groups, sizes = settle(lambda n: 1 / n)
    groups.failed("train", 100)
    groups.learn("train", 32, 320, 10)
    assert sizes == {"train": 32}


def test_only_a_size_that_was_no_better_is_tried_twice():
    groups, tried = GroupSizes(sizes := {}), []
    groups.allow("train")
    for seconds in (8, 4, 5, 2, 1):
        tried.append(sizes["train"])
        groups.learn("train", tried[-1], 1, seconds)
    assert tried == [2, 4, 8, 8, 16]
