import umbel
from tests.report.folders import (
    read_csv,
    round_,
    write_run,
)


def test_text_is_no_formula_and_numbers_stay_numbers():
    texts = ["=1+1", " @SUM(A1)", "-2+3", "a;+b", "a\n=b", 'é,"x"']
    rounds = [
        round_(n, metrics={"=a": {"b": text, "c": -0.5, "d": [1, 2]}}, aggregator="+node")
        for n, text in enumerate(texts, start=1)
    ]
    umbel.write_report(write_run("@run", rounds), csv="out.csv")
    rows = read_csv("out.csv")
    guarded = ["'=1+1", "' @SUM(A1)", "'-2+3", "a;'+b", "a\n'=b", 'é,"x"']
    assert [row["'=a.b"] for row in rows] == guarded
    cells = [rows[0][key] for key in ("run", "aggregator", "'=a.c", "'=a.d")]
    assert cells == ["'@run", "'+node", "-0.5", "[1, 2]"]
