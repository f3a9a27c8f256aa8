import shutil
from pathlib import Path

import pytest

import umbel
from tests.cluster.lab import loopback_nodes
from umbel.cluster.membership.node_folder import NodeFolder


def replace(name, old, new):
    return lambda: Path(name).write_text(Path(name).read_text().replace(old, new))


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (
            replace("c/n0/node.toml", "message_limit", "message_limt"),
            'did you mean "message_limit"',
        ),
        (replace("c/n0/node.toml", "format = 1", "format = 2"), "upgrade Umbel"),
        (replace("c/n0/node.toml", '"etcd"', '"/nowhere/etcd"'), "apt-get install etcd-server"),
        (replace("c/n0/node.toml", '"etcd"', '"true"'), "is not etcd 3.4 or a later 3.x"),
        (replace("c/n0/roster.json", "false", "true"), "authority has not signed it"),
        (replace("c/n0/roster.json", "{", ""), "is damaged; copy it"),
        (lambda: shutil.copy("c/n1/node.key", "c/n0"), "do not belong together"),
        (lambda: Path("c/n0/ca.crt").unlink(), "cannot read c/n0/ca.crt"),
    ],
)
def test_node_names_what_is_wrong_with_its_folder(make_app, spoil, said):
    umbel.init_cluster("c", loopback_nodes(2))
    spoil()
    with pytest.raises(umbel.InputError, match=said):
        umbel.run_node("c/n0", make_app().path)


def test_folder_as_windows_saves_it_opens_the_same():
    umbel.init_cluster("c", loopback_nodes(1))
    clean = NodeFolder(Path("c/n0"))
    for file in Path("c/n0").iterdir():
        mark = b"\xef\xbb\xbf" * (file.suffix in (".toml", ".json"))
        file.write_bytes(mark + file.read_bytes().replace(b"\n", b"\r\n"))
    saved = NodeFolder(Path("c/n0"))
    assert (saved.settings, saved.roster, saved.me) == (clean.settings, clean.roster, clean.me)
