import pytest

from umbel.flower.app.modules import is_own_module
from umbel.flower.codec.serializers import SERIALIZERS

RELEASED_NAMES = """
    float complex range tuple frozenset list set bytearray deque dict OrderedDict Counter
    defaultdict method path datetime date timedelta Message RecordDict ArrayRecord MetricRecord
    ConfigRecord Array ndarray Random RandomState Generator tensor torch.Generator scalar member
    namedtuple object state_dict
"""


def test_every_name_that_a_released_checkpoint_can_hold_has_a_serializer():
    assert set(RELEASED_NAMES.split()) <= SERIALIZERS.keys()


@pytest.mark.parametrize("name", ["umbel.units", "umbel.flower.calls", "flwr", "json"])
def test_umbel_and_libraries_are_not_taken_for_the_apps_own_code(name):
    assert not is_own_module(name)
