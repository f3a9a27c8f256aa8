import pytest

from umbel.cluster.membership.addresses import Address, read_address


@pytest.mark.parametrize("text", ["10.0.0.1:7100", "pi-1.local:1", "[fd00::1]:7100"])
def test_address_is_written_as_it_is_read(text):
    assert str(read_address(text, "it")) == text


def test_node_listens_beyond_loopback_only_if_its_address_lies_there():
    assert Address("localhost", 1).to_listen_on() == Address("127.0.0.1", 1)
    assert Address("pi.invalid", 1).to_listen_on().ip.is_unspecified
