import datetime
import json
import logging
import subprocess
import sys

from umbel.cli.cluster.app_output import records_in

FORGED = "2020-01-01T00:00:00.000Z ERROR other umbel: forged"
PROGRAM = rf"""
import logging, subprocess, sys
from umbel.cli.cluster.node_log import NodeLog, node_logging
from umbel.runs.events import Notice

CHILD = r"import os; os.write(2, b'\xff \x1b[2J 100%s\rnext\n'); 1 / 0"
with node_logging("pi-1", as_json=sys.argv[1] == "json") as capture:
    NodeLog().noticed(Notice(round=3, text="a 5% metric\n{FORGED}\u2028{FORGED}\r\udc80"))
    subprocess.run([sys.executable, "-Sc", CHILD])
    print("no line end", end="", file=sys.stderr)
    capture.close()
    logging.getLogger("asyncio").error("last")
"""


def logged(log_format):
    command = [sys.executable, "-c", PROGRAM, log_format]
    return subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()


def test_every_line_of_text_has_the_prefix_of_its_record():
    lines = [line.split(" ", 1) for line in logged("text")]
    now = datetime.datetime.now(datetime.UTC)
    assert all((now - datetime.datetime.fromisoformat(time)).days == 0 for time, _ in lines)
    texts = [text for _, text in lines]
    assert texts[:5] == [
        "WARNING pi-1 umbel: a 5% metric",
        rf"WARNING pi-1 umbel| {FORGED}\u2028{FORGED}\r\udc80",
        r"INFO pi-1 app: \xff \x1b[2J 100%s",
        "INFO pi-1 app: next",
        "ERROR pi-1 app: Traceback (most recent call last):",
    ]
    assert texts[-3:] == [
        "ERROR pi-1 app| ZeroDivisionError: division by zero",
        "INFO pi-1 app: no line end",
        "ERROR pi-1 umbel: last",
    ]


def test_json_has_one_object_for_each_record():
    records = list(map(json.loads, logged("json")))
    assert [r["level"] for r in records] == ["WARNING", "INFO", "INFO", "ERROR", "INFO", "ERROR"]
    assert list(records[0]) == ["time", "level", "node", "source", "round", "message"]
    assert records[0]["message"].startswith(f"a 5% metric\n{FORGED}")
    assert records[3]["message"].endswith("\nZeroDivisionError: division by zero")


def test_lines_keep_the_levels_that_flower_and_python_give_them():
    lines = ["WARNING :   slow\n", "INFO :      \n", "ERROR:root:no\n", "a.py:3: UserWarning: x\n"]
    assert list(records_in(lines)) == [
        (logging.WARNING, "slow"),
        (logging.ERROR, "root:no"),
        (logging.WARNING, "a.py:3: UserWarning: x"),
    ]
