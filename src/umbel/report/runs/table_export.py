"""`--table`: exports the table of settings as CSV, Markdown or LaTeX. Users' text stays text."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from umbel.report.runs.csv_export import encode_csv
from umbel.simulation.sweeps.results import SettingSummary, Spread
from umbel.simulation.sweeps.summary import ranked_names
from umbel.simulation.sweeps.table import CAPTION, PLUS_MINUS, SummaryTable, summary_table

SUFFIXES: tuple[str, ...] = (".csv", ".md", ".tex")

_MAX_METRICS = 6  # the CSV has all
_COSTS = ("simulated_seconds", "rounds_to_target", "seconds_to_target", "bytes_to_target")
_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$@#!:]")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_LATEX = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # After a row's end or a rule, these would be read as its options.
        **{character: f"{{{character}}}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        PLUS_MINUS: r"$\pm$",
        "\N{EN DASH}": "--",
        "\N{HORIZONTAL ELLIPSIS}": r"\dots{}",
    }
)


def to_table(file: Path, summaries: Sequence[SettingSummary], *, has_target: bool) -> bytes:
    """Return the table in the format that the file's name asks for."""
    if file.suffix.lower() == ".csv":
        return encode_csv(_csv_rows(summaries, has_target=has_target))
    table = summary_table(summaries, _MAX_METRICS, has_target=has_target)
    lines = _markdown(table) if file.suffix.lower() == ".md" else _latex(table)
    return "".join(f"{line}\n" for line in lines).encode(errors="replace")


def _csv_rows(summaries: Sequence[SettingSummary], *, has_target: bool) -> Iterator[list[object]]:
    """Numbers in full, with a column for each mean and each standard deviation."""
    keys = list(dict.fromkeys(key for each in summaries for key in each.settings))
    figures: dict[str, list[Spread | None]] = {
        name: [each.metrics.get(name) for each in summaries]
        for name in ranked_names(each.metrics for each in summaries)
    }
    costs = {name: [getattr(each, name) for each in summaries] for name in _COSTS}
    figures |= {name: spreads for name, spreads in costs.items() if any(spreads)}
    headings = ["runs", "done", "diverged", "failed", *(["reached"] if has_target else [])]
    headings += [f"{name}.{part}" for name in figures for part in ("mean", "std")]
    yield [*(f"setting.{key}" if key in headings else key for key in keys), *headings]
    for index, each in enumerate(summaries):
        row: list[object] = [each.settings.get(key) for key in keys]
        row += [each.runs, each.done, each.diverged, each.failed]
        if has_target:
            row.append(each.rounds_to_target.count if each.rounds_to_target else 0)
        for spread in (spreads[index] for spreads in figures.values()):
            row += [spread.mean, spread.deviation] if spread else [None, None]
        yield row


def _escaped(table: SummaryTable, escape: Callable[[str], str]) -> list[list[str]]:
    return [[escape(_CONTROL.sub(" ", c)) for c in row] for row in (table.headings, *table.rows)]


def _markdown(table: SummaryTable) -> list[str]:
    head, *rows = _escaped(table, lambda text: _MARKDOWN_SPECIAL.sub(r"\\\g<0>", text))
    rule = ["---" if column < table.keys else "---:" for column in range(len(head))]
    return [*(f"| {' | '.join(row)} |" for row in (head, rule, *rows)), "", CAPTION]


def _latex(table: SummaryTable) -> list[str]:
    head, *rows = (
        " & ".join(row) + r" \\" for row in _escaped(table, lambda text: text.translate(_LATEX))
    )
    columns = "l" * table.keys + "r" * (len(table.headings) - table.keys)
    return [
        f"% {CAPTION.replace(PLUS_MINUS, '+-')} Needs \\usepackage{{booktabs}}.",
        f"\\begin{{tabular}}{{{columns}}}",
        *(r"\toprule", head, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}",
    ]
