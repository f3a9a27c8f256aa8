"""Takes a ClientApp that is an object, and not a name in a module, from the server to the workers.

Flower pickles such an app anew for each call. So a call sees what the app's closures and a script's
globals hold when it is sent, and whatever it changes in them is lost. Scripts rely on both.

Here the app's large arrays are written once, to a file without a name. Each call maps that file
copy-on-write, and unpickles only the objects around the arrays. If the server changes something,
the calls carry the new pickle and the changed arrays along with their own.
"""

import gc
import mmap
import pickle
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import xxhash
from flwr.clientapp import ClientApp

from umbel.errors import InputError
from umbel.flower.app.loading import app_traceback, make_importable
from umbel.flower.app.project import Project
from umbel.flower.codec import pickling
from umbel.flower.codec.pickled_arrays import ALIGNMENT_BYTES
from umbel.runs.disk import writing


class ClientObjects(NamedTuple):
    """A ClientApp in the server's process."""

    app: ClientApp
    on_worker_start: Callable[[], object] | None = None


class _Version(NamedTuple):
    """One state of the app."""

    skeleton: bytes
    places: list[slice | int]
    """For each array, its place in the file, or its index among the arrays that a call carries."""


class PickledClient:
    """The app as it was when the run began. A fork inherits its file, and a pickle copies it."""

    def __init__(self, skeleton: bytes, buffers: Sequence[memoryview | bytes], cwd: Path) -> None:
        self.cwd = cwd
        """The server's working directory."""
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        places: list[slice | int] = []
        with writing(Path(tempfile.gettempdir())):
            for buffer in (b"\0", *buffers):  # an empty file cannot be mapped
                start = self._file.seek(-self._file.tell() % ALIGNMENT_BYTES, 1)
                places.append(slice(start, start + self._file.write(buffer)))
            self._file.flush()
        self.first = _Version(skeleton, places[1:])
        self._has_frozen = False

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        file = self._map()
        buffers = [bytes(file[p]) for p in self.first.places if isinstance(p, slice)]
        return type(self), (self.first.skeleton, buffers, self.cwd)

    def prepare(self, project: Project) -> None:
        """Import all that the app needs, and raise if it cannot be loaded in this process."""
        make_importable(project)
        pickling.forget_classes()
        try:
            self.load()
        except Exception as error:
            raise InputError(
                f"a worker cannot load the ClientApp:\n{app_traceback(error)}"
            ) from None
        gc.collect()  # the copy's mapping holds a descriptor, which would count against a fork

    def load(self, update: Sequence[bytes] = ()) -> ClientObjects:
        """Make a new copy of the app, as it was at first or as a `ClientPublisher` has seen it."""
        version: _Version = pickle.loads(update[-1]) if update else self.first
        file = self._map()
        buffers = [
            file[p] if isinstance(p, slice) else bytearray(update[p]) for p in version.places
        ]
        objects: ClientObjects = pickling.load(version.skeleton, buffers)
        return objects

    def free_copies(self) -> None:
        """Free the copies that are no longer used. Functions and their globals form cycles."""
        gc.collect()
        if not self._has_frozen:  # what the first call has imported would slow each collection
            gc.freeze()
        self._has_frozen = True

    def close(self) -> None:
        """Give up the file. Other processes keep theirs."""
        self._file.close()

    def _map(self) -> memoryview:
        return memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY))


class ClientPublisher:
    """The server's end: pickles the app, and later says how it has changed."""

    def __init__(self, objects: ClientObjects) -> None:
        self._objects = objects
        self._lock = threading.Lock()
        skeleton, buffers, _ = self._dump()
        self.pickled = PickledClient(skeleton, buffers, Path.cwd())
        self._places: dict[bytes, list[slice | int]] = defaultdict(list)
        for buffer, place in zip(buffers, self.pickled.first.places, strict=True):
            self._places[xxhash.xxh3_128_digest(buffer)].append(place)
        self._last_update: tuple[bytes, ...] = ()

    def update(self) -> tuple[bytes, ...]:
        """What `PickledClient.load` needs to make the app as it is now, if it has changed."""
        with self._lock:
            skeleton, buffers, _ = self._dump()
            # Two equal arrays must not share their memory, so each place is given out once.
            unused = {digest: iter(places) for digest, places in self._places.items()}
            version, changed = _Version(skeleton, []), list[bytes]()
            for buffer in buffers:
                place = next(unused.get(xxhash.xxh3_128_digest(buffer), iter(())), None)
                version.places.append(len(changed) if place is None else place)
                changed += [bytes(buffer)] if place is None else []
            update = () if version == self.pickled.first else (*changed, pickle.dumps(version))
            if update != self._last_update:  # workers know what they have by its identity
                self._last_update = update
            return self._last_update

    def _dump(self) -> pickling.Pickled:
        try:
            return pickling.dump(self._objects)
        except Exception as error:
            raise InputError(
                f"the ClientApp cannot be sent to the workers: {error}. Make that object inside "
                "the client's function, and not in a closure or a global that it uses"
            ) from None
