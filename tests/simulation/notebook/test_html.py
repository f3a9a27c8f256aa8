import math
from pathlib import Path
from xml.etree import ElementTree

from umbel.runs.events import Round
from umbel.simulation.notebook.html import result_html


def test_long_run_with_odd_metrics_gives_a_short_table_and_names_stay_text():
    rounds = [
        Round(
            round=number,
            clients=(0,),
            failed=0,
            failed_evaluations=0,
            wall_seconds=1,
            metrics={
                "train": {"<b>": math.nan if number == 2 else number, "list": [1], "nan": math.nan}
            },
        )
        for number in range(1, 101)
    ]
    page = ElementTree.fromstring(f"<div>{result_html(rounds, 1, Path('a&b'))}</div>")
    assert [cell.text for cell in page.iter("th")] == ["round", "clients", "train <b>", "train nan"]
    numbers = [row[0].text for row in page.find("table/tbody")]
    assert numbers == ["1", "2", "3", "4", "5", "…", "96", "97", "98", "99", "100"]
    (line,) = page.findall(".//{*}polyline")
    assert len(line.get("points").split()) == 99
