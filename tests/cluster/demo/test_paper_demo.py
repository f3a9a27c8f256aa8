import re

from tests.apps import run_umbel


def test_demo_plays_the_papers_story(etcd):
    done = run_umbel("cluster", "demo")
    assert done.returncode == 0, done.stderr
    story = re.findall(
        r"N1 aggregates|moves from N1|kill -9|takes over|the same weights", done.stdout
    )
    if "N1 takes over" in done.stdout and story[-2] == "moves from N1":
        del story[-2]  # etcd has stalled the better claim, and a move has made up for it
    assert story == ["N1 aggregates", "moves from N1", "kill -9", "takes over", "the same weights"]
    rounds = re.findall(r"round +(\d+)  (N\d) asks (N\d) and (N\d)", done.stdout)
    assert [int(number) for number, *_ in rounds] == list(range(1, 25))
    after_move = next(nodes for _, *nodes in rounds if nodes[0] != "N1")
    assert "N1" not in after_move
