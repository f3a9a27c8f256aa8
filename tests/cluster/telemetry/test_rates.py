"""Whose link is the limit, from transfers whose rates can be worked out by hand."""

from umbel.cluster.telemetry.rates import LinkRates, TimedTransfer

MEGABIT = 125_000


def after_rounds(seconds_by_client, size_bytes=MEGABIT):
    rates = LinkRates()
    for number in range(3):
        for name, seconds in seconds_by_client.items():
            rates.messages.add(TimedTransfer(name, size_bytes, 100 * number, seconds))
            rates.messages.add(TimedTransfer(name, 200, 100 * number + 50, 1))
    return rates


def test_client_that_is_faster_alone_shows_the_leaders_rate():
    rates = after_rounds(dict.fromkeys("abcd", 4))
    assert rates.figures("hub") == ({}, dict.fromkeys("abcd", 250_000))
    rates.messages.add_test("a", 900_000)
    assert rates.figures("hub") == ({"hub": 1e6}, {})
    assert rates.in_doubt() == ["b", "c", "d"]
    rates.messages.add_test("b", 500_000)
    assert rates.figures("hub") == ({"hub": 1e6}, {"b": 500_000})


def test_client_far_below_its_share_has_a_slow_link_of_its_own():
    rates = after_rounds({"a": 3, "b": 3, "slow": 30})
    rates.messages.add_test("a", 1e6)
    assert rates.figures("hub") == ({"hub": 1e6}, {"slow": 33_333})


def test_one_test_settles_it_if_the_clients_own_links_are_the_limit():
    rates = after_rounds({"slow": 8, "fast": 2, "middle": 4})
    assert rates.in_doubt() == ["fast", "middle", "slow"]
    rates.messages.add_test("fast", 520_000)
    assert rates.in_doubt() == []
    assert rates.figures("hub") == ({}, {"slow": 125_000, "fast": 500_000, "middle": 250_000})


def test_brief_transfers_give_no_rate_and_need_no_test():
    for rates in (after_rounds({"a": 0.01, "b": 0.01}), after_rounds({"a": 1e-300}, 10**9)):
        assert (rates.figures("hub"), rates.in_doubt()) == (({}, {}), [])
    assert after_rounds({"a": 1}).in_doubt() == []
