"""A client keeps its replies, so that a call that is repeated gets the same one."""

import pytest

from umbel.cluster.app import reply_cache
from umbel.cluster.app.reply_cache import ReplyCache
from umbel.cluster.rpc.protocol import CallRequest
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.errors import RunError
from umbel.flower.app.project import read_project
from umbel.runs.blobs import Document

ONE, TWO, STATE = "1" * 64, "2" * 64, "5" * 64

REPLY = Document({}, [b"noisy"])


def order(round_, ordinal=1, **fields):
    usual = {"message_type": "train", "is_in_round": round_ > 0, "is_retry": False, "state": None}
    usual |= {"epoch": 1, "subject": "" if round_ else "own"}
    return CallRequest.model_construct(round=round_, ordinal=ordinal, **usual | fields)


@pytest.fixture
def home(tmp_path):
    (home := NodeRunFolder(tmp_path, "run")).prepare()
    return home


@pytest.fixture
def restart(make_app, home):
    app = make_app()
    return lambda **config: ReplyCache(home, read_project(app.path, config))


def test_same_call_gets_the_same_bytes_and_other_content_is_refused(restart):
    restart().add(order(4), ONE, REPLY, STATE)
    calls = restart()
    assert calls.earlier_reply(order(4), ONE).read_bytes() == b"".join(REPLY.serialise())
    with pytest.raises(RunError, match="answered this call before with other content"):
        calls.earlier_reply(order(4), TWO)
    for other in (order(4, 2), order(5), order(0), order(4, message_type="evaluate")):
        assert calls.earlier_reply(other, TWO) is None


def test_state_does_not_go_back_whatever_the_aggregator_knows(restart):
    assert restart().state_for(order(4, state=ONE)) == ONE
    restart().add(order(4), ONE, REPLY, STATE)
    assert restart().state_for(order(4, state=ONE)) == STATE


def test_reply_goes_once_its_round_is_committed_and_that_round_is_never_answered_again(
    restart, home
):
    calls = restart()
    for round_ in (0, 4, 5):
        calls.add(order(round_), ONE, Document({}, [bytes(round_)]), None)
    assert len(list(home.replies.iterdir())) == 2
    assert calls.earlier_reply(order(0), ONE)
    with pytest.raises(RunError, match="no longer has the reply"):
        calls.earlier_reply(order(4), ONE)


@pytest.mark.parametrize(
    ("buffered", "following"),
    [
        (order(4), order(6, message_type="query", subject="own")),
        (order(4, 0, message_type="evaluate"), order(6)),
    ],
)
def test_buffered_reply_outlasts_a_call_that_can_follow_it_before_a_commit(
    restart, buffered, following
):
    calls = restart()
    for call in (buffered, following):
        calls.add(call, ONE, REPLY, None)
    assert calls.earlier_reply(buffered, ONE)
    calls.add(buffered.model_copy(update={"round": 7}), ONE, REPLY, None)
    for call in (buffered, following):
        with pytest.raises(RunError, match="no longer has the reply"):
            calls.earlier_reply(call, ONE)


def test_reply_that_is_damaged_or_found_no_room_is_not_made_again(restart, home, monkeypatch):
    monkeypatch.setattr(reply_cache, "_MAX_LASTING_REPLIES", 1)
    calls = restart()
    calls.add(order(0, 1), ONE, REPLY, None)
    calls.add(order(0, 2), ONE, REPLY, None)
    calls.earlier_reply(order(0, 1), ONE).write_bytes(b"rot")
    for ordinal, problem in (1, "lost the reply"), (2, "no longer has the reply"):
        with pytest.raises(RunError, match=problem):
            calls.earlier_reply(order(0, ordinal), ONE)
    assert calls.earlier_reply(order(0, 3), ONE) is None


def test_retry_or_a_changed_app_allows_a_new_reply(restart):
    restart().add(order(1), ONE, REPLY, None)
    assert restart().earlier_reply(order(1, is_retry=True), ONE)
    assert restart().earlier_reply(order(1, is_retry=True), TWO) is None
    assert restart(rounds=9).earlier_reply(order(1), ONE) is None


def test_call_that_may_be_unrecorded_is_refused_under_a_later_aggregator(restart, monkeypatch):
    monkeypatch.setattr(reply_cache, "_MAX_LASTING_REPLIES", 0)
    monkeypatch.setattr(reply_cache, "_MAX_NOT_KEPT", 0)
    restart().add(order(0), ONE, REPLY, None)
    assert restart().earlier_reply(order(0, subject="next"), TWO) is None
    with pytest.raises(RunError, match="no longer has the reply"):
        restart().earlier_reply(order(0, epoch=2), ONE)


def test_retry_voids_what_the_app_has_sent_by_itself_for_later_aggregators_too(restart):
    calls, retry = restart(), order(0, epoch=2, is_retry=True)
    calls.add(order(0), ONE, REPLY, None)
    calls.add(order(0, 2), ONE, REPLY, None)
    assert calls.earlier_reply(retry, ONE) is None
    calls.add(retry, ONE, REPLY, None)
    assert (
        calls.earlier_reply(retry, ONE) == calls.earlier_reply(order(0, epoch=3), ONE) is not None
    )
    assert calls.earlier_reply(order(0, 2, epoch=3), ONE) is None


def test_damaged_index_is_not_taken_for_a_new_client(restart, home):
    (home.states / "answered.json").write_text("{")
    with pytest.raises(RunError, match="damaged on its disk"):
        restart().state_for(order(1))
