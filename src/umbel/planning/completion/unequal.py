"""The completion time of some devices of a fleet, each with its own speed and its own link."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from umbel.arrays import Floats
from umbel.errors import InputError
from umbel.fleet.devices import apportion
from umbel.fleet.fleet import Fleet
from umbel.planning.channels import unequal_snr
from umbel.planning.channels.fading import TransferTime, capacity, power_ratio
from umbel.planning.completion.shares import optimal_shares
from umbel.planning.results import Share
from umbel.planning.scenario import MAX_DEVICES, Scenario
from umbel.units import format_bytes, format_count

Members = tuple[int, ...]
"""The indexes in the fleet of the devices that take part."""


class PhaseSeconds(NamedTuple):
    """The total time that a run spends in each phase."""

    distribute: float
    compute: float
    upload: float
    multicast: float


class _MessageCost(NamedTuple):
    """The time of a round's messages in one direction, apart from the radio channel."""

    seconds: Floats
    """For each device: half its round trip, plus the time on its own link if it has one."""
    server_seconds: float
    """The time on the server's link, for each wired device."""


class UnequalDevices:
    """The timing model of a fleet.

    A device with an SNR is a radio, and shares the scenario's band. Any other is wired, with a link
    of its own. The aggregator, if it is a device of the fleet, needs no transfers.
    """

    def __init__(self, scenario: Scenario, fleet: Fleet, *, has_snr: bool) -> None:
        """With `has_snr`, a device that has no SNR and no rate takes the scenario's SNR."""
        if scenario.channel == "blocks":
            raise InputError(
                "--fleet needs --channel retransmit or jensen; blocks is for equal devices"
            )
        if fleet.size > MAX_DEVICES:
            raise InputError(
                f"{fleet.source} has {fleet.size:,} devices; plan with at most {MAX_DEVICES:,}"
            )
        self.scenario, self.fleet = scenario, fleet
        devices, aggregator = fleet.devices, fleet.first_aggregator
        rtt, _, loss = fleet.links_to(aggregator, 0)
        is_aggregator = np.arange(fleet.size) == aggregator
        self.usable = np.flatnonzero((loss < 1) & (devices.availability > 0))
        if not len(self.usable):
            raise InputError(f"no device of {fleet.source} can be reached; lower a loss of 100%")
        decibels_by_kind = np.array([(k.snr_up_db, k.snr_down_db) for k in fleet.kinds], float)
        decibels = decibels_by_kind[devices.kind]
        has_no_link = (
            np.isnan(decibels[:, 0]) & np.isinf(devices.uplink_bps) & np.isinf(devices.downlink_bps)
        )
        self._ignores_snr = has_snr and not (has_no_link & ~is_aggregator).any()
        if has_snr:
            decibels[has_no_link] = scenario.snr_up_db, scenario.snr_down_db
        self._unlimited_count = 0 if has_snr else int((has_no_link & ~is_aggregator).sum())
        self.is_radio = ~np.isnan(decibels[:, 0]) & ~is_aggregator
        self._is_wired = ~self.is_radio & ~is_aggregator
        self._snr_up, self._snr_down = power_ratio(np.nan_to_num(decibels)).T

        # The seconds per bit on each wired link, which resends what it loses, and on the server's.
        repeats = self._is_wired / np.where(loss < 1, 1 - loss, 1)
        up, down = repeats / devices.uplink_bps, repeats / devices.downlink_bps
        if aggregator is None:
            server_sends, server_gets = 1 / fleet.server_uplink_bps, 1 / fleet.server_downlink_bps
        else:
            server_sends = 1 / devices.uplink_bps[aggregator]
            server_gets = 1 / devices.downlink_bps[aggregator]
        self._up = _MessageCost(
            rtt / 2 + scenario.update_bits * up, scenario.update_bits * server_gets
        )
        self._down = _MessageCost(
            rtt / 2 + scenario.model_bits * down, scenario.model_bits * server_sends
        )

        # The seconds to send, to receive and to compute on all of the examples.
        data_bits = scenario.examples * scenario.example_bits
        self._serving = data_bits * server_sends
        by_radio = 1 / (scenario.bandwidth_hz * capacity(self._snr_down))
        self._receiving = data_bits * np.where(self.is_radio, by_radio, down)
        given = devices.example_seconds
        example = np.where(np.isnan(given), scenario.compute_cost_seconds / devices.speed, given)
        self._computing = scenario.examples * example / scenario.local_accuracy

    def phases(self, members: Members, rounds: float, *, is_whole: bool = False) -> PhaseSeconds:
        """Time a run with the best shares of the examples, rounded to whole ones if `is_whole`."""
        chosen = np.array(members)
        shares = self._shares(chosen, rounds, is_whole=is_whole)
        receiving = shares * self._receiving[chosen]
        distribute = max(
            receiving[self.is_radio[chosen]].sum(),
            receiving.max(),
            self._serving * shares[self._is_wired[chosen]].sum(),
        )
        upload, multicast = self.transfers(members)
        compute = (shares * self._computing[chosen]).max()
        return PhaseSeconds(
            distribute, rounds * compute, rounds * upload.mean, rounds * multicast.mean
        )

    def transfers(self, members: Members, *, is_for_percentile: bool = False) -> list[TransferTime]:
        """Return the distributions of one round's upload and multicast."""
        scenario, chosen = self.scenario, np.array(members)
        radios, wired = chosen[self.is_radio[chosen]], chosen[self._is_wired[chosen]]
        over_air = [TransferTime.of([0], [1])] * 2
        if len(radios):
            up, down = (
                bits / scenario.bandwidth_hz for bits in (scenario.update_bits, scenario.model_bits)
            )
            upload, band = unequal_snr.upload(scenario.channel, up, self._snr_up[radios])
            over_air = [
                upload,
                unequal_snr.multicast(scenario.channel, down, self._snr_down[radios]),
            ]
            if is_for_percentile and scenario.channel == "jensen":
                over_air = [
                    unequal_snr.single_fade_time(up / band, self._snr_up[radios], upload.mean),
                    unequal_snr.single_fade_time(
                        np.full(len(band), down), self._snr_down[radios], over_air[1].mean
                    ),
                ]
        return [
            transfer.with_fixed_delays(
                seconds[radios].max(initial=0),
                max(seconds[wired].max(initial=0), len(wired) * each),
            )
            for transfer, (seconds, each) in zip(over_air, (self._up, self._down), strict=True)
        ]

    def rough_costs(self, count: int, rounds: float) -> tuple[Floats, Floats]:
        """Estimate each device's seconds for its examples and its messages, as one of `count`."""
        scenario = self.scenario
        over_air = (
            count * scenario.update_bits / capacity(self._snr_up / count)
            + scenario.model_bits / capacity(self._snr_down / count)
        ) / scenario.bandwidth_hz
        messages = self._up.seconds + self._down.seconds + self.is_radio * over_air
        receiving = self._receiving * np.where(self.is_radio, count, 1)
        return (receiving + rounds * self._computing) / count, rounds * messages

    def describe(self, members: Members, rounds: float) -> tuple[Share, ...]:
        """Return the examples and the bandwidth that each of these devices gets."""
        scenario, chosen = self.scenario, np.array(members)
        shares, is_radio = self._shares(chosen, rounds, is_whole=True), self.is_radio[chosen]
        hertz = np.zeros((len(chosen), 2))
        if is_radio.any():
            needs = (shares / capacity(self._snr_down[chosen]))[is_radio]
            band = unequal_snr.upload(scenario.channel, 1, self._snr_up[chosen[is_radio]])[1]
            hertz[is_radio] = scenario.bandwidth_hz * np.column_stack([needs / needs.sum(), band])
        return tuple(
            Share(
                name=self.fleet.names[device],
                examples=round(share * scenario.examples),
                distribute_hz=down or None,
                upload_hz=up or None,
            )
            for device, share, (down, up) in zip(
                members, shares.tolist(), hertz.tolist(), strict=True
            )
        )

    def remarks(self, members: Members, shares: Sequence[Share]) -> list[str]:
        """List the assumptions and the ignored settings that the user should know of."""
        fleet, remarks = self.fleet, list(self.fleet.remarks)
        if self._unlimited_count:
            remarks.append(
                f"with no SNR and no rate, {format_count(self._unlimited_count, 'device')} "
                "can send at any speed; to put them on the radio channel, give --snr"
            )
        if self._ignores_snr:
            remarks.append(
                "--snr changed nothing, since each device has an SNR or a rate of its own"
            )
        if not self.is_radio.any() and self.scenario.bandwidth_hz != Scenario().bandwidth_hz:
            remarks.append("--bandwidth changed nothing, since no device has an SNR")
        if lost := fleet.size - len(self.usable):
            remarks.append(f"left out {format_count(lost, 'device')} that cannot be reached")
        kinds = [fleet.kinds[fleet.devices.kind[device]] for device in members]
        if any(kind.availability < 1 or kind.dropout for kind in kinds):
            remarks.append(
                "the plan counts on its devices staying online, which the fleet says some do not"
            )
        for kind, share in zip(kinds, shares, strict=True):
            if (size := share.examples * self.scenario.example_bits / 8) > (kind.ram_bytes or size):
                remarks.append(
                    f"{share.name} gets {format_bytes(size)} of examples, more than its RAM"
                )
                break
        return remarks

    def _shares(self, chosen: np.ndarray, rounds: float, *, is_whole: bool) -> Floats:
        shares = optimal_shares(
            rounds * self._computing[chosen],
            self._receiving[chosen],
            self.is_radio[chosen],
            self._is_wired[chosen],
            self._serving,
        )
        if not is_whole:
            return shares
        examples = self.scenario.examples
        wanted = np.maximum(shares * examples - 1, 1e-9)  # beyond the one that each must have
        parts = [int(part) for part in wanted / wanted.sum() * 2**62]
        whole: Floats = (np.array(apportion(parts, examples - len(chosen))) + 1) / examples
        return whole
