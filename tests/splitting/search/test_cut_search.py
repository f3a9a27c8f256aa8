import pytest

from tests.splitting.models.tflite_models import TfliteWriter, residual, sequence
from umbel.errors import InputError
from umbel.splitting.search.api import plan_split, split_tradeoff

NAMED = ("centralised", "horizontal", "vertical", "rows")


def worst_bytes(plan):
    return max(node.rx_bytes + node.tx_bytes for node in plan.nodes)


@pytest.fixture
def funnel():
    """Its first layers have 16 kB of activations, and its last ones 110 kB of weights."""
    net = TfliteWriter([32, 16, 2])
    x = net.conv(net.conv(net.input, 16), 16, depthwise=True)
    x = net.conv(net.conv(x, 32, stride=(4, 4)), 64, stride=(2, 2))
    return net.save(net.dense(net.conv(net.conv(x, 64), 80), 2))


def test_layers_are_cut_in_different_ways_when_no_one_way_fits(funnel):
    limits = {"nodes": 4, "ram": 6200, "flash": "48kB"}
    for layout in NAMED:
        with pytest.raises(InputError, match="does not fit"):
            plan_split(funnel, layout=layout, **limits)
    plan = plan_split(funnel, steps=1500, **limits)
    assert all(node.ram_bytes <= 6200 and node.flash_bytes <= 48_000 for node in plan.nodes)
    assert plan.cuts[0].by == "rows" != plan.cuts[-2].by


@pytest.mark.parametrize("model", [residual, sequence])
def test_the_default_loses_to_no_named_layout_and_can_be_repeated(model):
    best, again = (plan_split(model(), nodes=3, steps=300, seed=1) for _ in range(2))
    named = [plan_split("model.tflite", nodes=3, layout=layout) for layout in NAMED]
    assert worst_bytes(best) <= min(map(worst_bytes, named))
    assert best.lower_bound <= min(plan.cost for plan in (best, *named))
    assert best.cuts == again.cuts


def test_bands_of_rows_swap_only_their_halos():
    net = TfliteWriter([12, 5, 2])
    plan = plan_split(net.save(net.conv(net.conv(net.input, 4), 3)), nodes=3, layout="rows")
    # The middle node gets 6 rows of the input and a row from each neighbour, and gives 4 rows.
    assert (plan.nodes[1].rx, plan.nodes[1].tx) == (6 * 10 + 2 * 20, 2 * 20 + 4 * 15)


def test_a_depthwise_layer_after_a_cut_by_channels_needs_no_traffic():
    net = TfliteWriter([6, 5, 2])
    file = net.save(net.conv(net.conv(net.input, 4), 4, depthwise=True))
    node = plan_split(file, nodes=2, layout="vertical").nodes[0]
    assert (node.rx, node.tx) == (60, 60)


def test_the_fewest_nodes_fit_and_one_less_does_not(funnel):
    plan = plan_split(funnel, fewest=True, flash="48kB", steps=1000)
    assert len(plan.nodes) == 3
    assert "no fewer can hold it" in plan.remarks[-1]


def test_it_says_when_one_device_would_do(funnel):
    alone = plan_split(funnel, nodes=1).nodes[0]
    for ram, is_enough in ((alone.ram_bytes, True), (alone.ram_bytes - 1, False)):
        remarks = plan_split(funnel, nodes=2, ram=ram, steps=50).remarks
        assert any("one device would do" in remark for remark in remarks) == is_enough


def test_an_imbalance_is_kept_to_and_its_cost_is_named(funnel):
    plan = plan_split(funnel, nodes=4, imbalance="10%", steps=1000)
    total = plan_split(funnel, nodes=1).nodes[0].weights
    assert max(node.weights for node in plan.nodes) <= 1.1 * total / 4 + 1
    assert "the balance of the weights costs bytes" in plan.remarks[0]


def test_private_inputs_stay_on_their_sensor():
    plan = plan_split(residual(), nodes=3, sensors={2: "0-215"}, private_inputs=True, steps=300)
    assert (plan.cuts[0].nodes, plan.sink.tx) == ((2,), 0)
    with pytest.raises(InputError, match="keeps the inputs on their sensors"):
        plan_split(residual(), nodes=3, sensors=2, private_inputs=True, steps=100)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"sensors": {0: "0-4"}}, "not whole rows or whole channels"),
        ({"layout": "columns"}, "only a dense network in floats"),
        ({"precision": "float"}, "the model is quantised"),
        ({"objective": "time"}, "give --fleet"),
        ({"ram": 100}, "before it holds any weight"),
        ({"ram": 700}, "B of RAM and has 700 B"),
    ],
)
def test_what_cannot_be_planned_is_explained(settings, cause):
    with pytest.raises(InputError, match=cause):
        plan_split(residual(), nodes=2, steps=50, **settings)


def test_the_tradeoff_shows_ram_fall_with_more_bands(funnel):
    points = split_tradeoff(funnel, nodes=[1, 4], seconds=0.1)
    one, four = (point.ram_bytes for point in points if point.layout == "rows")
    assert four < 0.4 * one
