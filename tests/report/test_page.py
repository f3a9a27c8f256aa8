"""The pages, in a real browser."""

from pathlib import Path

import umbel
from tests.apps import App
from tests.report.folders import DONE, call, failure, round_, write_run

MARKUP = '</script><img src=x onerror=alert(1)><a href="x">{{7*7}} %{x}</a><!--'


def section(page, title):
    return page.locator("section").filter(has=page.locator(f"> :text-is('{title}')"))


def rows(table):
    script = "all => all.map(row => [...row.cells].map(cell => cell.textContent))"
    return table.locator("tbody tr").evaluate_all(script)


def traces(page, title):
    drawing = page.locator("figure, section").filter(has=page.locator(f"> :text-is('{title}')"))
    return drawing.locator(".drawing").evaluate("drawing => drawing.data")


def test_page_of_a_simulation_shows_what_happened_in_it(tmp_path, visit):
    app = App(tmp_path / "app", train="if (client, round) == (3, 2): raise ValueError('no data')")
    result = app.simulate(fleet="four-pis", example_time="1ms", run_config={"rounds": 3})
    report = umbel.write_report(result.folder)
    page = visit(report.page)

    assert tuple(page.locator(".findings li").all_text_contents()) == report.findings
    (by_round,), (by_time,) = (traces(page, f"client, by {x}") for x in ("round", "simulated time"))
    assert by_round["y"] == by_time["y"] == [1.5, 1, 1.5]
    assert round(by_time["x"][-1] / result.simulated_seconds, 6) in (1, 1000)
    calls = {trace["name"]: len(trace["x"]) for trace in traces(page, "Workers")}
    assert calls == {"train": 11, "failed": 1}
    assert section(page, "Workers").locator(".bars .point").count() == 12

    moves, first, *_ = section(page, "Latency").locator("table").all()
    assert rows(moves) == [["2", "N1", "N2", "a mean latency of 119 ms in place of 249 ms"]]
    assert rows(first)[0] == ["N1", "245", "", "237", "256", "242"]
    assert first.locator(".marked td").first.text_content() == "N1"
    assert "training waited for N1 in 2 of 3 rounds" in "".join(report.findings)
    clients = {row[1]: row[2:5] for row in rows(section(page, "Client profiles"))}
    assert clients == {"N4": ["3", "2", "1"]} | {f"N{n}": ["3", "3", "0"] for n in (1, 2, 3)}
    assert "raise ValueError('no data')" in section(page, "Failures").locator("pre").inner_text()


def test_markup_from_an_app_stays_text_on_a_page_that_compares(visit):
    name = "<img src=x onerror=alert(1)>"
    table = {"nodes": [0, 1], "latency_ms": [[0, 5], [None, 0]], "mean_latency_ms": [5, None]}
    events = [
        {"event": "latency", "round": 1, **table},
        round_(1, metrics={MARKUP: {MARKUP: 1, "text": MARKUP}}, aggregator=MARKUP),
        round_(2, aggregator=name),
        failure(1, 0, MARKUP, f"{MARKUP}\ud800\0", traceback=MARKUP),
        {"event": "notice", "round": 1, "text": MARKUP},
        {"event": "end", "status": "failed", "error": MARKUP},
    ]
    calls = [call(0, 0, machine=name, message_type=name, outcome=name)]
    hostile = write_run(name, events, calls, app=MARKUP, names=[name] * 4, rules={MARKUP: MARKUP})
    page = visit(umbel.write_report([hostile, write_run("plain", [DONE])]).page)

    page.locator(".subpage .drawing:has(.ytick:has-text('worker')) .point").hover(force=True)
    assert page.locator(".hovertext").text_content().startswith(f"{name}, round 1, {name}")
    assert page.locator("main :is(img, a[href])").count() == 0
    assert page.locator("svg a").count() == 0
    assert page.locator("pre").all_text_contents() == [MARKUP, MARKUP]
    assert name in page.locator(".legendtext").all_text_contents()
    assert f"{name}: worker 1 " in page.locator(".ytick").all_text_contents()
    assert ["1", "warning", MARKUP] in rows(page.locator(".listing"))
    assert f"The run failed, after 2 rounds: {MARKUP}" in page.locator("li").all_text_contents()


def test_100_000_clients_are_all_there_but_few_are_drawn(visit):
    asked = range(0, 100_000, 20)
    calls = [call(c, c / 20, 9 if c == 77_780 else 0.5, machine=f"m{c % 3}") for c in asked]
    run = write_run("run", [round_(1, asked), DONE], calls, clients=100_000)
    page = visit(umbel.write_report(run).page)
    profiles = section(page, "Client profiles")

    assert page.locator("*").count() < 3000
    assert page.locator(".ytick:has-text('m2: worker 1')").count() == 1
    assert "client 1 to client 19, client 21" in section(page, "Who took part").inner_text()
    assert profiles.locator("output").text_content() == "1 to 15 of 100,000"
    assert rows(profiles)[0] == ["77780", "1", "1", "9 s", "100%", "1 MB"]
    profiles.get_by_role("button", name="Client").click()
    profiles.get_by_role("button", name="Next").click()
    assert rows(profiles)[0][0] == "15"
    profiles.get_by_role("searchbox").fill("99999")
    assert [row[:3] for row in rows(profiles)] == [["99999", "0", "0"]]


def test_plans_and_splits_get_the_same_kind_of_page(visit):
    plan = umbel.plan(max_devices=20)
    umbel.draw_plan(plan, "plan.html")
    page = visit("plan.html")
    assert page.locator(".findings li").first.text_content().startswith("The bottleneck is")
    assert traces(page, "Completion time, and its phases")[1]["x"] == [plan.best.devices]
    assert page.locator("output").text_content() == "1 to 15 of 20"

    Path("split.json").write_text("[[[0, 0, 0], [1, 1, 0]], [[1, 1]]]")
    split = umbel.cost_split("split.json")
    umbel.draw_split(split, "split.html")
    page = visit("split.html")
    assert page.locator(".findings li").first.text_content().startswith(f"The cost is {split.cost}")
    assert [layer["y"] for layer in traces(page, "Weights")] == [[4, 2], [0, 2]]
    assert [row[3] for row in rows(page)] == [str(n.rx) for n in (*split.nodes, split.sink)]
