import html
import re

import umbel
from tests.report.folders import DONE, STORED_CLUSTER, call, failure, round_, scores, write_run


def findings(events, calls=(), **manifest):
    return umbel.write_report(write_run("run", [*events, DONE], calls, **manifest)).findings


def text_of(report):
    """The words of a page, without its tags and the data of its charts."""
    body = re.search(r"<main>.*</main>", report.page.read_text(encoding="utf-8"), re.DOTALL)[0]
    words = re.sub(r"<script.*?</script>|<[^>]*>", " ", body, flags=re.DOTALL).split()
    return html.unescape(" ".join(words))


def test_page_gives_one_wall_time_and_says_what_it_counts():
    calls = [call(0, 0), call(0, 6.5, round=2)]  # a slow checkpoint lies between the two rounds
    text = text_of(umbel.write_report(write_run("run", [*scores("loss", [2, 1]), DONE], calls)))
    assert re.findall(r"[\d.]+ m?s\b", text) == ["2 s", "2 s"]
    assert "after 2 s of wall time, counting only the rounds." in text
    assert "Wall time 2 s" in text
    assert "A simulation's wall time is the sum of its rounds" in text
    assert "this axis includes the checkpoints" in text


def test_page_defines_the_times_of_its_own_kind_of_run_and_a_comparison_those_of_all():
    timed, node = write_run("run", [*scores("loss", [2, 1], 30), DONE]), STORED_CLUSTER / "a"

    def defined(*runs):
        own_part, *_ = text_of(umbel.write_report(runs, "page.html")).split("Each run")
        return re.findall(
            r"(Simulated time|simulation's wall time|cluster's wall time) is", own_part
        )

    assert defined(timed) == ["Simulated time", "simulation's wall time"]
    assert defined(node) == ["cluster's wall time"]
    assert defined(timed, node) == defined(timed) + defined(node)


def test_share_of_round_time_is_that_of_the_three_slowest():
    waits = [(5, 20), (5, 11), (7, 18), (2, 12), (9, 4)]
    rounds = [
        round_(n, range(12), simulated_seconds=20, straggler=client, straggler_seconds=seconds)
        for n, (client, seconds) in enumerate(waits, start=1)
    ]
    kinds = {"hub": {"count": 1, "is_counted": False}, "pi": {"count": 11, "is_counted": True}}
    assert findings(rounds, clients=12, fleet={"device": kinds}) == (
        "Three clients took 61% of the round time: training waited for pi-4, pi-6 and pi-1 in 4 of "
        "5 rounds.",
        "Every client took part, in 5 rounds.",
    )


def test_only_clients_that_stand_out_in_training_are_named():
    calls = [call(client, client) for client in range(4)]
    calls += [call(4, 4, 6, peak_ram_bytes=10**9), call(0, 10, 50, message_type="evaluate")]
    assert findings([round_(1, range(5))], calls, clients=5)[:2] == (
        "One client took 60% of the workers' training time: client 4, at 6 s a call against a "
        "median of 1 s.",
        "The most memory went to client 4: 1 GB, against a median of 1 MB.",
    )


def test_absent_clients_are_counted_without_a_list_of_all():
    events = [
        round_(1, range(4), participants=[0], late=[1]),
        failure(1, 2, "vram", "too big"),
        failure(1, 3, "lost"),
        failure(1, 0, "crashed", retried=True),
    ]
    assert findings(events, clients=10**8) == (
        "99,999,999 of 100,000,000 clients never took part: 3 were asked, but always late or "
        "failing, and the rest were never asked.",
        "1 of 4 updates (25%) came too late to be used.",
        "2 calls failed, on client 2 and client 3: 1 ran out of GPU memory and 1 lost the machine. "
        "In round 1: too big",
        "1 call went wrong and got another try.",
    )


def test_loss_that_diverges_is_told_with_its_round():
    assert "The server loss became NaN or infinite in round 4." in findings(
        scores("loss", [1, None, 1e300, None, None])
    )


def test_best_of_a_loss_is_its_least():
    assert findings(scores("val_loss", [3, 1, 2], 10))[0] == (
        "The server val_loss went from 3 in round 1 to 2 in round 3, after 30 s of simulated time. "
        "Its best was 1, in round 2."
    )
