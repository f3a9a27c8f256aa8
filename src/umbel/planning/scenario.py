"""The parameters of the paper's model, and the keywords that set them."""

from dataclasses import dataclass
from typing import TypedDict

CHANNELS = ("retransmit", "jensen", "blocks")
MAX_DEVICES = 100_000
MAX_EXAMPLES = 10**15


class ScenarioSettings(TypedDict, total=False):
    """The keys of a scenario, as Python's keywords. docs/plan.md explains them."""

    channel: str
    coherence: float | str
    examples: int | float | str
    example_size: float | str
    update_size: float | str
    model_size: float | str
    bandwidth: float | str
    snr: float | str
    snr_up: float | str
    snr_down: float | str
    regularization: float | str
    gamma: float | str
    local_accuracy: float | str
    gap: float | str
    compute_cost: float | str
    max_devices: int | str


@dataclass(frozen=True, slots=True, kw_only=True)
class Scenario:
    """The settings that a plan is made for. The defaults are the paper's, at 10 dB."""

    channel: str = "retransmit"
    coherence_seconds: float = 0.01
    examples: int = 10_000
    example_bits: float = 1e6
    update_bits: float = 1e5
    model_bits: float = 1e5
    bandwidth_hz: float = 1e7
    snr_up_db: float = 10.0
    snr_down_db: float = 10.0
    regularization: float = 0.01
    gamma: float | None = None
    """The weight of each device's update. None stands for 1/K."""
    local_accuracy: float = 0.01
    """A device makes 1 / local_accuracy passes over its examples in a round."""
    gap: float = 0.01
    compute_cost_seconds: float = 1e-6
    """The time to process one example once."""
    max_devices: int = 100


def flag_of(key: str) -> str:
    """Return the command-line flag of a setting."""
    return f"--{key.replace('_', '-')}"
