import json
from pathlib import Path

from umbel.runs.jsonl import read_lines
from umbel.units import MB


def test_long_lines_of_a_log_are_read_whole():
    texts = ["a" * (MB - len('{"text": ""}\n') + more) for more in (-1, 0, 1, MB)]
    file = Path("events.jsonl")
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    assert [line.record["text"] for line in read_lines(file)] == texts
