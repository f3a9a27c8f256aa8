"""Opens the key-value store that a voter's folder names."""

import ssl

from umbel.cluster.kv.etcd import EtcdStore
from umbel.cluster.kv.etcd_process import EtcdProcess, client_address
from umbel.cluster.kv.sqlite import SqliteStore
from umbel.cluster.kv.store import KeyValueStore
from umbel.cluster.membership.node_folder import LEDGER_FILES, SETTINGS, NodeFolder
from umbel.errors import InputError


def open_store(folder: NodeFolder) -> tuple[KeyValueStore, EtcdProcess | None]:
    """The store, and the etcd that this node must run for it, if any."""
    roster, settings = folder.roster, folder.settings
    if roster.ledger == "sqlite":
        if not (file := (folder.path / settings.sqlite_file).resolve()).is_file():
            raise InputError(
                f"the voters share the ledger {file}, which is not there; keep their folders "
                f"where they were made, or set sqlite_file in {folder.path / SETTINGS}"
            )
        return SqliteStore(file, roster.lease_seconds), None
    process, endpoints = None, settings.etcd_endpoints
    if roster.ledger == "etcd" and (listen := folder.listen):
        folder.check_etcd_key()
        process, endpoints = EtcdProcess(folder, listen), (f"https://{client_address(listen)}",)
    if not endpoints:
        raise InputError(f'{folder.path / SETTINGS} needs the key "etcd_endpoints"')
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if any(endpoint.startswith("https") for endpoint in endpoints):
        authority, certificate, key = (folder.path / name for name in LEDGER_FILES)
        try:
            tls.load_verify_locations(authority)
            tls.load_cert_chain(certificate, key, password="")
        except OSError as error:
            raise InputError(
                f"cannot use {', '.join(LEDGER_FILES)} in {folder.path}: {error.strerror}"
            ) from None
    return EtcdStore(endpoints, tls, f"/umbel/{roster.cluster}/", roster.lease_seconds / 2), process
