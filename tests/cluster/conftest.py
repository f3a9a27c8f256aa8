import itertools
import re
from contextlib import ExitStack

import pytest

from tests.cluster.labs import TrialLab

# gRPC itself prints one frame of _schedule_rpc_coro if a call is cancelled just as the node ends.
_OWN_TRACEBACK = re.compile(
    r'File "(?!.*_schedule_rpc_coro).*(umbel/cluster/(?!app/)|asyncio|grpc)|Exception ignored'
)


@pytest.fixture
def make_lab(make_app, tmp_path, request):
    """Makes clusters. Afterwards, what their nodes have recorded must be one history."""
    numbers, labs = itertools.count(1), []

    def make(app, *names, ledger="etcd", **options):
        if ledger == "etcd":
            request.getfixturevalue("etcd")
        directory = tmp_path / f"cluster {next(numbers)}"
        labs.append(stack.enter_context(TrialLab(directory, app, *names, ledger=ledger, **options)))
        return labs[-1]

    with ExitStack() as stack:
        yield make
    for lab in labs:
        assert lab.flaws() == []
        for log in lab.directory.glob("*.log"):
            assert not _OWN_TRACEBACK.search(log.read_text()), log.read_text()
