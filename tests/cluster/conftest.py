import itertools
import re
from contextlib import ExitStack

import pytest

from tests.cluster.lab import AppLab

# gRPC itself prints one frame of _schedule_rpc_coro if a call is cancelled just as the node ends.
_OWN_TRACEBACK = re.compile(
    r'File "(?!.*_schedule_rpc_coro).*(umbel/cluster/(?!app/)|asyncio|grpc)|Exception ignored'
)


@pytest.fixture
def make_lab(make_app, tmp_path, request):
    """Makes clusters. Afterwards, the nodes' records must agree, and no log have a traceback."""
    numbers, labs = itertools.count(1), []

    def make(app, *names, ledger="sqlite", **options):
        if ledger == "etcd":
            request.getfixturevalue("etcd")
        directory = tmp_path / f"cluster {next(numbers)}"
        labs.append(stack.enter_context(AppLab(directory, app, *names, ledger=ledger, **options)))
        return labs[-1]

    with ExitStack() as stack:
        yield make
    for lab in labs:
        assert lab.inconsistencies() == []
        for log in lab.directory.glob("*.log"):
            assert not _OWN_TRACEBACK.search(log.read_text()), log.read_text()


@pytest.fixture
def make_pair(make_lab):
    """Makes clusters of the voter "a" and the client "b"."""
    return lambda app, **options: make_lab(app, "a", "b", **options)
