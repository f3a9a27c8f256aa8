import random

from umbel.runs.blobs import Blobs, Document
from umbel.runs.borrowing import StateWriter, read_state

SIZE = 100_000


class Store:
    def __init__(self, directory):
        self.directory, self.blobs = directory, Blobs(directory)
        self.writer = StateWriter(self.blobs)

    def put(self, weights, *others):
        """Store a state as a run does, and return how many parts' worth of bytes were written."""
        before = set(self.directory.iterdir())
        state = Document({"arrays": {"bytes": 0}}, [weights, *others])
        self.last = self.writer.put(state)
        self.blobs.keep_only([self.last.state, *self.last.lenders])
        assert read_state(self.blobs, self.last.state, self.last.lenders) == state
        assert self.blobs.get(self.last.base or self.last.state).parts[0] == weights
        return sum(path.stat().st_size for path in set(self.directory.iterdir()) - before) // SIZE


def part(seed, size=SIZE):
    return random.Random(seed).randbytes(size)


def test_part_that_stays_the_same_is_written_twice_at_most(tmp_path):
    store = Store(tmp_path)
    assert [store.put(part(n, 3 * SIZE), part("data")) for n in range(4)] == [4, 4, 3, 3]


def test_weights_that_stay_the_same_are_borrowed_from_one_blob(tmp_path):
    store = Store(tmp_path)
    assert [store.put(part("weights"), part(n, 2 * SIZE)) for n in range(3)] == [3, 2, 2]


def test_growing_history_needs_few_blobs_and_little_writing(tmp_path):
    store = Store(tmp_path)
    written = sum(store.put(part(n), *map(part, range(100, 100 + n))) for n in range(1, 41))
    assert len(store.last.lenders) <= 9
    assert written < 40 * 6
