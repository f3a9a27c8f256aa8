"""The section on failures, and the table of the notices that the run showed its user."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from umbel.report.parts import (
    Column,
    Excerpt,
    Finding,
    Listing,
    Paragraph,
    Part,
    Section,
    StaticTable,
)
from umbel.report.runs.readers.events import FailureLine
from umbel.report.runs.run import RunData
from umbel.report.runs.wording import join_names, one_line
from umbel.units import format_count

_MAX_LISTED = 20_000
_MAX_TRACEBACKS = 20
_MAX_CHARACTERS = 20_000
_CAUSES = {
    "raised": "raised an exception",
    "error": "replied with an error",
    "crashed": "crashed",
    "memory": "ran out of memory",
    "vram": "ran out of GPU memory",
    "lost": "lost the machine",
    "timeout": "timed out",
    "screened": "sent an unusable reply",
    "dropout": "dropped out",
}


def findings(run: RunData) -> Iterator[Finding]:
    """Say how many calls failed and why, and name the clients if they are few."""
    if lost := run.failed_calls:
        causes = Counter(failure.cause for failure in lost)
        why = join_names([f"{count:,} {_cause(cause)}" for cause, count in causes.most_common()], 4)
        if len(causes) == 1:
            why = f"{'it' if len(lost) == 1 else 'all'} {_cause(lost[0].cause)}"
        clients = list(dict.fromkeys(failure.client for failure in lost))
        who = format_count(len(clients), "client")
        who = join_names([run.name(client) for client in clients]) if len(clients) <= 3 else who
        text = f"{format_count(len(lost), 'call')} failed, on {who}: {why}."
        # A dropout is what the fleet file asked for, and its reason adds nothing.
        first = next((failure for failure in lost if failure.cause != "dropout"), None)
        if first:
            text += f" In round {first.round:,}: {one_line(first.reason)}"
        yield Finding(text, is_warning=bool(first))
    if retried := len(run.failures) - len(lost):
        yield Finding(f"{format_count(retried, 'call')} went wrong and got another try.")


def section(run: RunData) -> Section:
    """Show the run's own error, the failed calls by cause and one by one, and their tracebacks."""
    parts: list[Part] = (
        [Excerpt("The error that ended the run", _tail(run.error))] if run.error else []
    )
    if run.failures:
        parts += [_by_cause(run, run.failures), _listing(run, run.failures[:_MAX_LISTED])]
    else:
        parts.append(Paragraph("No call has failed."))
    for failure in [f for f in run.failures if f.traceback][:_MAX_TRACEBACKS]:
        title = f"Traceback of {run.name(failure.client)} in round {failure.round:,}: "
        parts.append(Excerpt(one_line(title + failure.reason), _tail(failure.traceback or "")))
    if run.nodes:
        parts.append(Paragraph("A node records failures only while it is the aggregator."))
    return Section("Failures", parts)


def notices(run: RunData) -> Iterator[Listing]:
    """List what the terminal showed as notes and warnings."""
    if shown := run.notices[:_MAX_LISTED]:
        columns = [
            Column("Round", "count", [notice.round for notice in shown]),
            Column("Kind", "text", ["warning" if n.is_warning else "note" for n in shown]),
            Column("Text", "text", [one_line(notice.text, 1000) for notice in shown]),
        ]
        yield Listing(title="Notices", columns=columns)


def _cause(cause: str) -> str:
    return _CAUSES.get(cause, cause)


def _tail(text: str) -> str:
    """Shorten a long text but keep its end, where a traceback has its error."""
    if len(text) <= _MAX_CHARACTERS:
        return text
    return f"\N{HORIZONTAL ELLIPSIS}{text[-_MAX_CHARACTERS:]}"


def _by_cause(run: RunData, failures: Sequence[FailureLine]) -> StaticTable:
    groups: dict[str, list[FailureLine]] = defaultdict(list)
    for failure in failures:
        groups[failure.cause].append(failure)
    rows = [
        [
            _cause(cause),
            f"{sum(not failure.retried for failure in group):,}",
            f"{sum(failure.retried for failure in group):,}",
            join_names(
                [run.name(client) for client, _ in Counter(f.client for f in group).most_common()]
            ),
        ]
        for cause, group in sorted(groups.items(), key=lambda item: -len(item[1]))
    ]
    headings = ["The client", "Calls lost", "Tried again", "Most often"]
    return StaticTable(headings=headings, rows=rows, prose=(0, 3))


def _listing(run: RunData, failures: Sequence[FailureLine]) -> Listing:
    causes = [f"{f.cause}, tried again" if f.retried else f.cause for f in failures]
    columns = [
        Column("Round", "count", [f.round for f in failures]),
        Column("Client", "text", [run.name(f.client) for f in failures]),
        Column("Message", "text", [f.message_type for f in failures]),
        Column("Cause", "text", causes),
        Column("Reason", "text", [one_line(f.reason, 500) for f in failures]),
    ]
    is_cut = len(failures) < len(run.failures)
    caption = f"The first {len(failures):,} of {len(run.failures):,}; events.jsonl has all."
    return Listing(title="Each failure", caption=caption if is_cut else "", columns=columns)
