"""A voter's decision on a new order, which it then writes to the ledger in one transaction."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from itertools import islice

from umbel.cluster.kv.run_store import EXTENDED_KEY, ORDER_KEY, RunSnapshot
from umbel.cluster.kv.store import KeyValueStore, KvSnapshot, Put
from umbel.cluster.options import NodeOptions
from umbel.cluster.orders.trial import AppTrial
from umbel.cluster.rpc.order_protocol import OrderReceipt
from umbel.cluster.state.manifest import ClusterManifest
from umbel.cluster.state.order import ExtensionTerms, RunOrder, SignedOrder
from umbel.cluster.state.records import Commit
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.errors import InputError, PrivacyError, RunError, UmbelError
from umbel.runs.extension import may_ask_for_more_rounds
from umbel.units import format_some

ORDER_IS_STALE = "the cluster has gone on since this order was made; give the command again"

_MAX_DELETIONS = 60  # etcd takes 128 operations in a transaction; the next order deletes the rest
_USED_NAME = "names/{}"
_NEW_RUN = "start a new run with `umbel cluster start`"
_OR_FORCE = ", or add --force to extend this one unchecked"


@dataclass(eq=False)
class OrderReview:
    """Checks one order against the `ledger` as it was just read. A refusal changes nothing."""

    order: RunOrder
    kv: KeyValueStore
    ledger: KvSnapshot
    options: NodeOptions
    """Those of the present run."""
    manifest: ClusterManifest
    trial: AppTrial
    fetch_blobs: Callable[[Mapping[str, int]], Awaitable[bool]] | None
    """None if this voter cannot take part in the present run."""
    is_private: bool

    def __post_init__(self) -> None:
        self._present = RunSnapshot(self.ledger, self.options.run, self.manifest)

    async def place(self, signed: SignedOrder) -> OrderReceipt:
        """Write the order to the ledger, or raise an `InputError` that says why not."""
        order, prefix = self.order, f"runs/{self.options.run}/"
        ordered = self.options.for_run(order.run, order.run_config)
        if order.extension:
            puts = await self._extend(ordered, order.extension)
        else:
            puts = await self._start(ordered)
        watched = [ORDER_KEY, *([prefix + "ending"] if self._present.ending else [])]
        unchanged = {key: self.ledger.revision_of(key) for key in watched}
        # Without its role, a leader that is still at work can commit nothing more.
        puts += [Put(ORDER_KEY, signed.encode()), Put(prefix + "role", None)]
        if not await self.kv.write(unchanged, *puts):
            raise InputError(ORDER_IS_STALE)
        return OrderReceipt(rounds=self.trial.rounds)

    async def _start(self, ordered: NodeOptions) -> list[Put]:
        """Returns the deletion of all runs before the present one, of which only the names stay.

        A name is never used twice, since some node may still have that run's states and ending.
        """
        name, present = ordered.run, self._present
        keys = [key for key in self.ledger.entries if key.startswith("runs/")]
        is_known = NodeRunFolder(self.trial.folder.path, name).path.exists()
        is_known = is_known or _USED_NAME.format(name) in self.ledger.entries
        if is_known or any(key.startswith(f"runs/{name}/") for key in keys):
            raise InputError(f'the cluster has had a run "{name}" already; give --run a new name')
        is_going = not present.ending and (present.has_leader or self.fetch_blobs)
        if is_going and not self.order.is_forced:
            raise InputError(
                f'the run "{self.options.run}" is still going; wait for its end, or add --force to '
                "abandon it"
            )
        try:
            await self.trial.load(ordered)
        except UmbelError as error:
            raise InputError(f"the app does not load: {error}") from None
        outdated = (key for key in keys if not key.startswith(f"runs/{self.options.run}/"))
        deleted = list(islice(outdated, _MAX_DELETIONS))
        names = {_USED_NAME.format(key.split("/")[1]) for key in deleted}
        return [*(Put(key, None) for key in deleted), *(Put(key, b"used") for key in names)]

    async def _extend(self, ordered: NodeOptions, terms: ExtensionTerms) -> list[Put]:
        """Returns the writes after which the run looks like a longer one that lost its leader."""
        manifest = ClusterManifest.of(ordered)
        commit = _without_own_rounds(self._last_commit(terms))
        checkpoint = commit.checkpoint
        change = self._change_to(ordered)
        self._require_confirmation(terms)  # also before the trial, which may take a while
        if not (self.fetch_blobs and await self.fetch_blobs(checkpoint.blobs)):
            raise RunError(f"it cannot get an intact copy of round {checkpoint.round}")
        try:
            refusal = await self.trial.extend(
                self.options, ordered, checkpoint, is_forced=self.order.is_forced
            )
        except UmbelError as error:
            raise self._refusal(f"{change}, but {error}", advice="") from None
        if refusal:
            force = _OR_FORCE if refusal.can_force else ""
            raise self._refusal(f"{change}, but {refusal.reason}", _NEW_RUN + force)
        self._require_confirmation(terms)
        prefix = f"runs/{ordered.run}/"
        return [
            Put(prefix + "manifest", manifest.encode()),
            Put(prefix + EXTENDED_KEY, str(self.order.number).encode()),
            Put(prefix + "ending", None),
            Put(prefix + "commit", commit.encode()),
        ]

    def _last_commit(self, terms: ExtensionTerms) -> Commit:
        ending, commit = self._present.ending, self._present.commit
        if not ending:
            raise self._refusal("it is still going", "wait for its end")
        if (self.order.run, terms.ended_epoch) != (self.options.run, ending.epoch):
            raise InputError(ORDER_IS_STALE)
        if ending.error:
            raise self._refusal("it has failed")
        if ending.reached:
            raise self._refusal(f"it has met its --target, in round {ending.reached.round}")
        if not (commit and commit.checkpoint.heads):
            raise self._refusal("a custom loop has checkpoints only with umbel.resumable")
        if unsaved := [name for _, head in commit.checkpoint.heads for name in head["unsaved"]]:
            raise self._refusal(f"its checkpoints could not hold {format_some(unsaved)}")
        if commit.checkpoint.loop_round != terms.round:
            raise InputError(ORDER_IS_STALE)
        if commit.checkpoint.has_later_states and not self.order.is_forced:
            raise self._refusal(
                "after its last loop, the app has changed a client's Context.state, which never "
                "goes back",
                _NEW_RUN + _OR_FORCE,
            )
        return commit

    def _change_to(self, ordered: NodeOptions) -> str:
        """Describe the one key that changes. Raises if anything else does."""
        stored = self._present.manifest or self.manifest
        present = ClusterManifest.of(self.options)
        if present.digest != stored.digest:
            raise self._refusal(present.differences(stored, "in that run"))
        old, new = self.options.project, ordered.project
        if self.options.for_run(ordered.run, old.overrides).project != old:
            raise self._refusal("the app's pyproject.toml has changed")
        before, after = old.run_config, new.run_config
        changes = [
            f"{k} goes from {before[k]!r} to {v!r}" for k, v in after.items() if v != before[k]
        ]
        if not may_ask_for_more_rounds(before, after):
            raise self._refusal(
                format_some(changes) or "that is the run config that it has",
                "give --run-config with the one key that asks for more rounds",
            )
        return changes[0]

    def _require_confirmation(self, terms: ExtensionTerms) -> None:
        if (self.is_private or self.trial.is_private) and not terms.is_privacy_confirmed:
            raise PrivacyError(
                f'the run "{self.options.run}" uses differential privacy, and each further round '
                "spends more of every client's privacy budget"
            )

    def _refusal(self, reason: str, advice: str = _NEW_RUN) -> InputError:
        text = f'cannot extend the run "{self.options.run}": {reason}'
        return InputError(f"{text}; {advice}" if advice else text)


def _without_own_rounds(commit: Commit) -> Commit:
    """Free the numbers of the rounds that the app has made by itself after its last loop."""
    checkpoint = commit.checkpoint
    if checkpoint.round == checkpoint.loop_round:
        return commit
    earlier = checkpoint.model_copy(update={"round": checkpoint.loop_round, "finished": None})
    return commit.model_copy(update={"checkpoint": earlier})
