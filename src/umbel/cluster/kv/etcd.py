"""The key-value store on etcd, through the JSON gateway that every version since 3.4 has."""

import json
import math
import ssl
from base64 import b64decode, b64encode
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager, suppress
from itertools import groupby
from typing import Any

import httpx

from umbel.cluster.kv.store import KvEntry, KvSnapshot, Put, UnavailableError

_QUIET_TIMEOUTS = 5  # a watch may be silent for this many timeouts
_NOT_FOUND = 5  # gRPC's code, which etcd gives for a lease that has ended
# Without this, a member that is cut off lets a watch hang for ever, and a write for 7 s.
_NEEDS_LEADER = {"Grpc-Metadata-Hasleader": "true"}


class EtcdStore:
    """Uses only the keys under `prefix`. After a failure, it turns to the next endpoint."""

    def __init__(
        self, endpoints: Sequence[str], tls: ssl.SSLContext, prefix: str, timeout_seconds: float
    ) -> None:
        self._endpoints = list(endpoints)
        self._prefix = prefix
        self._range = {
            "key": _encode(prefix.encode()),
            "range_end": _encode(prefix.encode() + b"\xff"),
        }
        self._timeout_seconds = timeout_seconds
        self._http = httpx.AsyncClient(
            verify=tls, trust_env=False, headers=_NEEDS_LEADER, timeout=timeout_seconds
        )

    async def read(self) -> KvSnapshot:
        """All keys, including the effect of every write that has returned."""
        answer = await self.call("kv/range", self._range) or {}
        entries = {self._name(pair): _entry(pair) for pair in answer.get("kvs", ())}
        return KvSnapshot(int(answer["header"]["revision"]), entries)

    async def write(self, unchanged: Mapping[str, int], *puts: Put) -> int | None:
        """Apply all `puts` if the keys in `unchanged` are so, and return the new revision."""
        compare = [
            {"key": self._key(key), "target": "MOD", "result": "EQUAL", "mod_revision": revision}
            for key, revision in unchanged.items()
        ]
        success = [
            {"request_delete_range": {"key": self._key(key)}}
            if value is None
            else {"request_put": {"key": self._key(key), "value": _encode(value), "lease": str(n)}}
            for key, value, n in puts
        ]
        answer = await self.call("kv/txn", {"compare": compare, "success": success})
        return int(answer["header"]["revision"]) if answer and answer.get("succeeded") else None

    async def watch(self) -> AsyncIterator[KvSnapshot]:
        """Yield the present snapshot, and then the snapshot of each later revision."""
        while True:
            yield (snapshot := await self.read())
            # After a long silence, start over: a host that has lost power closes no connection.
            with self._url_of("watch") as url, suppress(httpx.ReadTimeout):
                async with aclosing(self._changes(url, snapshot.revision)) as changes:
                    async for revision, events in changes:
                        yield (
                            snapshot := KvSnapshot(revision, self._apply_events(snapshot, events))
                        )

    async def grant(self, seconds: float) -> int:
        """Create a lease, and return its id."""
        return int((await self.call("lease/grant", {"TTL": math.ceil(seconds)}) or {})["ID"])

    async def renew(self, lease: int) -> bool:
        """Extend a lease. Returns False if it has expired already."""
        answer = await self.call("lease/keepalive", {"ID": str(lease)})
        return bool(answer and int(answer["result"].get("TTL", 0)) > 0)

    async def release(self, lease: int) -> None:
        """End a lease now."""
        await self.call("lease/revoke", {"ID": str(lease)})

    async def close(self) -> None:
        """Close the connections."""
        await self._http.aclose()

    async def call(self, path: str, request: Mapping[str, object]) -> dict[str, Any] | None:
        """Call any method of etcd's API. Returns None if etcd answers "not found"."""
        with self._url_of(path) as url:
            response = await self._http.post(url, json=request)
            answer: dict[str, Any] = json.JSONDecoder().raw_decode(response.text)[0]
            if answer.get("code") == _NOT_FOUND:
                return None
            if response.is_error or "error" in answer:
                raise UnavailableError(_error_text(answer))
            return answer

    @contextmanager
    def _url_of(self, path: str) -> Iterator[str]:
        """Give the URL of a method. On any failure, rotate the endpoints and raise."""
        endpoint = self._endpoints[0]
        try:
            yield f"{endpoint}/v3/{path}"
        except (httpx.HTTPError, OSError, ValueError, UnavailableError) as error:
            if self._endpoints[0] == endpoint:
                self._endpoints.append(self._endpoints.pop(0))
            cause = "its answer is not JSON" if isinstance(error, json.JSONDecodeError) else error
            raise UnavailableError(f"{endpoint}: {str(cause) or 'no answer'}") from None

    async def _changes(self, url: str, after: int) -> AsyncGenerator[tuple[int, Any], None]:
        request = {"create_request": self._range | {"start_revision": after + 1}}
        timeout = httpx.Timeout(self._timeout_seconds, read=_QUIET_TIMEOUTS * self._timeout_seconds)
        async with self._http.stream("POST", url, json=request, timeout=timeout) as response:
            async for line in response.aiter_lines():
                message = json.loads(line or '{"result": {}}')
                if (result := message.get("result")) is None or result.get("canceled"):
                    raise UnavailableError(_error_text(result or message))
                for change in groupby(
                    result.get("events", ()), lambda e: int(e["kv"]["mod_revision"])
                ):
                    yield change
        raise UnavailableError("etcd has hung up")

    def _apply_events(self, snapshot: KvSnapshot, events: Iterator[Any]) -> dict[str, KvEntry]:
        entries = dict(snapshot.entries)
        for event in events:
            if event.get("type") == "DELETE":
                entries.pop(self._name(event["kv"]), None)
            else:
                entries[self._name(event["kv"])] = _entry(event["kv"])
        return entries

    def _key(self, name: str) -> str:
        return _encode(f"{self._prefix}{name}".encode())

    def _name(self, pair: Mapping[str, str]) -> str:
        return b64decode(pair["key"]).decode().removeprefix(self._prefix)


def _encode(data: bytes) -> str:
    return b64encode(data).decode()


def _entry(pair: Mapping[str, str]) -> KvEntry:
    return KvEntry(b64decode(pair.get("value", "")), int(pair["mod_revision"]))


def _error_text(answer: Mapping[str, Any]) -> str:
    inner = answer["error"] if isinstance(answer.get("error"), dict) else answer
    return str(inner.get("message") or inner.get("cancel_reason") or "it has ended the watch")
