from umbel.splitting.search.api import plan_split


def test_the_swap_search_keeps_even_shares_and_improves_on_its_start():
    start, end = (plan_split([5, 5, 5], nodes=4, layout="swap", steps=n) for n in (1, 1_000_000))
    assert sorted(node.weights for node in end.nodes) == [12, 12, 13, 13]
    assert 8 <= end.cost <= 12 < start.cost
