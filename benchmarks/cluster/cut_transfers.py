"""How many bytes a model costs on a slow link that is cut every few seconds."""

import itertools
import random
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.cluster.lab import Lab, run_config
from benchmarks.cluster.namespaces import can_make_namespaces
from benchmarks.suites import Table
from umbel.cluster.demo.proxy import LinkDelay
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.runs.folder import RunFolder
from umbel.units import MB

APP = Path(__file__).with_name("cut_app")

_MODEL_BYTES = 24 * MB
_RATE_BPS = 8e6
_LINK = LinkDelay(0.05)
_UP_SECONDS = (2.0, 4.0)
_DOWN_SECONDS = 0.5
_CUTS_FOR_A_RESTART = 4
_MAX_SECONDS = 900


def cut_transfers(scratch: Path) -> Table:
    """Count the bytes of each kind of transfer, with their headers and all that goes beside them.

    The voters `a` and `b` run the round. The voter `late` starts only after the end, so they stay.
    """
    if not can_make_namespaces():
        raise SystemExit("cut-transfers needs network namespaces, and so Linux and root")
    arguments = ["--app", APP, *run_config({"size": _MODEL_BYTES // 4}), "--no-aggregator-training"]
    arguments += ["--move-above", "never", "--wait-for-all", "1s", "--linger", "1h"]
    yield ["Transfer", "Size, MB", "Cuts", "Restarts", "Arrived", "With what the cuts lost"]
    voters, clients = ("a", "b", "late"), ("phone", "laptop")
    with Lab(scratch / "cut", arguments, voters, clients, shaped=True) as lab:
        lab.timeout_seconds = _MAX_SECONDS
        phone, late, laptop = (_BadLink(lab, name) for name in ("phone", "late", "laptop"))
        spool = NodeRunFolder(lab.directory / "a", "default").spool
        lab.start_nodes("a", "b", "phone")
        lab.wait_until(lambda: phone.run_folder.incoming.exists() and phone.has_partial())
        yield ["A call's message", *phone.suffer(phone.has_replied)]
        yield ["Its reply", *phone.suffer(lambda: lab.round, is_upload=True)]
        yield ["The final weights", *phone.suffer(phone.run_folder.weights.exists)]
        if (
            lab.events("a", "round")[0]["failed"]
            or len(lab.terms()) > 1
            or any(spool.glob("*.partial"))
        ):
            raise RuntimeError(f"the cuts have disturbed the run:\n{lab.output_of('a')}")

        lab.start_nodes("late")
        cells = late.suffer(late.has_caught_up, size=late.blob_bytes)
        yield ["A voter's checkpoints", *cells]
        yield ["The same cuts, with nothing to fetch", *late.suffer(None, size=late.blob_bytes)]

        out = scratch / "cut-pulled.safetensors"
        command = [sys.executable, "-m", "umbel", "cluster", "pull", str(lab.directory / "laptop")]
        with subprocess.Popen(
            [*laptop.prefix, *command, "--out", out], stdout=subprocess.DEVNULL
        ) as pull:
            lab.wait_until(lambda: any(scratch.glob("cut-pulled*")) or pull.poll() is not None)
            yield ["`cluster pull`", *laptop.suffer(lambda: pull.poll() is not None)]
        weights = {RunFolder(link.run_folder.path).weights_sha256() for link in (phone, late)}
        if weights != {lab.all_events("end")[0]["weights"]} or (
            out.read_bytes() != phone.run_folder.weights.read_bytes()
        ):
            raise RuntimeError("the weights that have arrived are not the run's")


class _BadLink:
    """One node's links to all others, which are slow, and can be cut."""

    def __init__(self, lab: Lab, name: str) -> None:
        assert lab.namespaces
        self.prefix = lab.namespaces.prefix(name)
        self.run_folder = NodeRunFolder(lab.directory / name, "default")
        self._lab, self._name, self._carried = lab, name, lab.namespaces.carried_bytes
        self._counted = {False: 0, True: 0}
        self._last_cuts = 0
        self._chance = random.Random(0)
        lab.shape_links(_LINK, name)
        pairs = (pair for pair in itertools.permutations(lab.names, 2) if name in pair)
        lab.namespaces.rates_bps |= dict.fromkeys(pairs, _RATE_BPS)

    def has_partial(self) -> bool:
        return any(self.run_folder.incoming.iterdir())

    def has_replied(self) -> bool:
        return any(self.run_folder.replies.glob("*.blob"))

    def has_caught_up(self) -> bool:
        view = self.run_folder.read_view()
        return bool(view and view.model and self.run_folder.weights.exists())

    def blob_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.run_folder.blobs.iterdir())

    def suffer(
        self,
        is_done: Callable[[], object] | None,
        *,
        is_upload: bool = False,
        size: Callable[[], int] = lambda: _MODEL_BYTES,
    ) -> list[str]:
        """Cut the link again and again until a transfer is done, and give the cells of its row.

        Without `is_done`, cut it as often as the last time.
        """
        is_done = is_done or (lambda: cuts >= self._last_cuts)
        cuts = restarts = lost_bytes = 0
        began = time.monotonic()
        cut_at = began + self._chance.uniform(*_UP_SECONDS)
        while not is_done():
            time.sleep(0.02)
            if time.monotonic() - began > _MAX_SECONDS:
                raise TimeoutError(self._lab.output_of(self._name))
            if time.monotonic() > cut_at:
                lost_bytes += self._cut(is_upload=is_upload)
                cuts += 1
                if cuts % _CUTS_FOR_A_RESTART == 0 and self._name in self._lab.processes:
                    self._lab.start_nodes(self._name)
                    self._wait_for_bytes(is_done)
                    restarts += 1
                cut_at = time.monotonic() + self._chance.uniform(*_UP_SECONDS)
        totals = {up: self._bytes(is_upload=up) for up in (False, True)}
        carried, self._counted = totals[is_upload] - self._counted[is_upload], totals
        self._last_cuts = cuts
        ratios = (f"{count / size():.3f}x" for count in (carried - lost_bytes, carried))
        return [f"{size() / MB:.1f}", str(cuts), str(restarts), *ratios]

    def _cut(self, *, is_upload: bool) -> int:
        """Drop all packets for a while, and end the node's connections, as a new address would.

        Returns the bytes that were sent in vain meanwhile.
        """
        self._lab.shape_links(LinkDelay(loss=1), self._name)
        before = self._bytes(is_upload=is_upload)
        command = [*self.prefix, "ss", "--kill", "--tcp", "state", "connected"]
        subprocess.run(command, capture_output=True, check=True)
        time.sleep(_DOWN_SECONDS)
        lost_bytes = self._bytes(is_upload=is_upload) - before
        self._lab.shape_links(_LINK, self._name)
        return lost_bytes

    def _wait_for_bytes(self, is_done: Callable[[], object]) -> None:
        """Wait until a restarted node is back, since cuts before that would cost nothing."""
        before = self._bytes(is_upload=True)
        self._lab.wait_until(lambda: self._bytes(is_upload=True) > before + 5000 or is_done())

    def _bytes(self, *, is_upload: bool) -> int:
        end = 0 if is_upload else 1
        return sum(size for pair, size in self._carried.copy().items() if pair[end] == self._name)
