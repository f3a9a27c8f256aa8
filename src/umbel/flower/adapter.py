"""What the round loop needs of a server, whichever of Flower's APIs it is written for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from flwr.app import ArrayRecord, Message
from flwr.serverapp import Grid

from umbel.flower.codec.variables import Variable

Phase = Literal["train", "evaluate"]
Exchange = Callable[[Sequence[Message]], list[Message]]
"""Sends a phase's messages through the round loop, and returns the replies that it keeps."""


class Aggregated(NamedTuple):
    """What a round's training has given."""

    has_model: bool
    has_metrics: bool


class LoopState(ABC):
    """What a checkpoint must keep of one loop over rounds."""

    name: str
    """Says what runs the rounds, so that no checkpoint is given to something else."""
    roots: Mapping[str, object]
    """The app's objects that are saved whole. Their names are stored in checkpoints."""
    variables: Mapping[str, Variable]
    """Further ways to the app's state. What they lead to is saved once it has changed."""
    unsaved: Sequence[str] = ()
    """State that is known to be out of reach."""

    @property
    @abstractmethod
    def arrays(self) -> ArrayRecord:
        """The present weights."""

    def state(self) -> Mapping[str, object]:
        """Anything else that must be kept."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:  # noqa: B027 - there may be nothing
        """Go on from what `state` gave, which has the weights under "arrays" too."""

    def metrics_of(self, number: int) -> object:
        """A round's part of the history that the app gets at the end."""
        return None

    def restore_metrics(self, number: int, metrics: Any) -> None:  # noqa: B027
        """Put back what `metrics_of` gave. The rounds come in order."""


class ServerAdapter(LoopState):
    """The steps of a round. The adapter keeps the model and the metrics that they give."""

    strategy: object
    grid: Grid
    """The Grid that the app has given, which may be its own wrapper of Umbel's."""
    timeout: float | None = None
    evaluates_on_server_first = False
    """Whether the server's own evaluation comes before the clients'."""
    is_secure = False
    """Whether the training is a protocol for secure aggregation, which cannot be repeated."""
    takes_cutoff = True
    """Whether the training can stop waiting once enough replies have come."""
    calls_own_proxies = False
    """Whether `configure` has made no messages since `aggregate_*` will call the app's proxies."""

    @abstractmethod
    def begin(self) -> None:
        """Get the first weights, and evaluate them on the server."""

    @abstractmethod
    def configure(self, phase: Phase, number: int) -> list[Message]:
        """Have the strategy make a phase's messages."""

    @abstractmethod
    def aggregate_train(
        self, number: int, messages: Sequence[Message], replies: list[Message]
    ) -> Aggregated:
        """Have the strategy make the next model."""

    @abstractmethod
    def aggregate_evaluate(
        self, number: int, messages: Sequence[Message], replies: list[Message]
    ) -> None:
        """Have the strategy aggregate the clients' evaluations."""

    @abstractmethod
    def evaluate_on_server(self, number: int) -> None:
        """Evaluate the present model on the server, if the app does."""

    def custom_phase(self, phase: Phase) -> Callable[[int, Exchange], object] | None:
        """The app's own code for a whole phase, in place of `configure` and `aggregate_*`."""
        return None
