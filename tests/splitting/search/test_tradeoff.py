from umbel.splitting.search.api import split_tradeoff


def test_the_tradeoff_has_less_memory_for_each_node_added():
    points = split_tradeoff([16, 8, 4], nodes=[1, 2, 4], seconds=0.3)
    best = [point for point in points if point.layout == "best"]
    assert [point.nodes for point in best] == [1, 2, 4]
    assert best[0].memory == 16 * 8 + 8 * 4 + 28 > best[1].memory > best[2].memory
    assert {point.layout for point in points} == {"best", "horizontal", "vertical", "columns"}
