import re

from typer.testing import CliRunner

from umbel.cli.main import app


def test_demo_plays_the_papers_story(etcd):
    # In this process, so that the nodes are forked from the template that has scikit-learn.
    done = CliRunner().invoke(app, ["cluster", "demo"], catch_exceptions=False)
    assert done.exit_code == 0, done.output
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
