"""Which flags an etcd is given. The versions that are not installed are stood in for by scripts."""

from pathlib import Path

import pytest

import umbel
from umbel.cluster.kv.etcd_program import EtcdProgram

SCRIPT = """#!/bin/sh
for flag; do case $flag in {unknown})
    flag=${{flag%%=*}}; echo "flag provided but not defined: ${{flag#-}}" >&2; exit 2;;
esac; done
echo "etcd Version: {version}"
"""


def flags_of(program):
    return {flag[2:].partition("=")[0] for flag in program.command({})[1:]}


def etcd_like(version, unknown="none"):
    (path := Path("etcd").absolute()).write_text(SCRIPT.format(version=version, unknown=unknown))
    path.chmod(0o755)
    return EtcdProgram(str(path))


def test_installed_etcd_has_the_flag_without_which_a_voter_behind_a_router_is_refused(etcd):
    assert any(
        f.endswith("peer-skip-client-san-verification") for f in flags_of(EtcdProgram("etcd"))
    )


def test_later_etcd_gets_no_flag_that_it_has_dropped():
    program = etcd_like("3.12.0-rc.1", "--experimental-*|--max-snapshots=*|--logger=*")
    assert program.version == "3.12.0-rc.1"
    assert flags_of(program) == {
        "peer-skip-client-san-verification", "snapshot-count", "snapshot-catchup-entries",
    }  # fmt: skip


@pytest.mark.parametrize("version", ["3.3.27", "2.3.8", "4.0.0", "13.5.0", ""])
def test_other_versions_are_refused(version):
    with pytest.raises(umbel.InputError, match=r"is not etcd 3\.4 or a later 3\.x"):
        etcd_like(version)
