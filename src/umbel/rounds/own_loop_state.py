"""What a checkpoint keeps of a loop that uses `umbel.resumable`."""

from types import FrameType

from flwr.app import ArrayRecord, Context

from umbel.flower.adapter import LoopState
from umbel.flower.app.identity import client_of
from umbel.flower.app.modules import is_own_module
from umbel.flower.codec.liveness import live_variables
from umbel.flower.codec.variables import globals_of_frame, values_of, variables_of_frame
from umbel.flower.codec.weights import weights_in_state


class OwnLoopState(LoopState):
    """The state of a custom loop: `context.state`, and the variables of the functions it runs in.

    A local variable that is first set inside the loop is left out if no later round can read it,
    as is usual for a round's replies.
    """

    name = "umbel.resumable"

    def __init__(
        self, context: Context, frame: FrameType | None, clients: int, *, is_wrapped: bool
    ) -> None:
        self._context = context
        self.roots, self.variables = {}, {}
        self.unsaved = ["the iterator around umbel.resumable, such as zip"] if is_wrapped else []
        values: dict[str, object] = {}
        # Beyond the runner lies a script's own code, whose variables are not this loop's.
        while frame and frame.f_globals.get("__name__") != "umbel.runtime.server_runner":
            if is_own_module(frame.f_globals.get("__name__")):
                local = variables_of_frame(frame, {*frame.f_locals, *live_variables(frame)})
                self.variables = {**self.variables, **globals_of_frame(frame), **local}
                values |= values_of(local)
            frame = frame.f_back
        self.shared_with_nodes = [
            name
            for name, value in values.items()
            if isinstance(value, ArrayRecord) or _are_node_ids(value, clients)
        ]
        """The variables that another aggregator would begin with other values of."""

    @property
    def arrays(self) -> ArrayRecord:
        """The weights that the app has left in its state, if it has."""
        return weights_in_state(self._context) or ArrayRecord()


def _are_node_ids(value: object, clients: int) -> bool:
    if not (isinstance(value, list | tuple | set) and value):
        return False
    return all(type(item) is int and 0 <= client_of(item) < clients for item in value)
