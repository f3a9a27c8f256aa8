import pytest

from umbel import InputError
from umbel.profiling.profile import Profile
from umbel.profiling.records import ProfileLog, read_profiles
from umbel.runs.folder import RunFolder

CALLS = [
    (3, "train", Profile(2.0, 1.0, 0.5, 900)),
    (4, "train", Profile(4, 4, 1, 70, 7, 2, 0.5, 8)),
]


@pytest.fixture
def log(tmp_path):
    log = ProfileLog(RunFolder(tmp_path))
    for call in CALLS:
        log.add(*call, round=1)
    log.flush()
    return log


def read_after(change, tmp_path):
    folder = RunFolder(tmp_path)
    folder.profiles_path.write_bytes(change(folder.profiles_path.read_bytes()))
    return list(read_profiles(folder))


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data,
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n"),
        lambda data: data.rstrip(),
        lambda data: data + b'{"client": 5, "mess',
    ],
    ids=["as written", "saved on Windows", "no last newline", "cut short by a kill"],
)
def test_profiles_read_back_whole(log, tmp_path, change):
    assert read_after(change, tmp_path) == CALLS


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"900", b"-1", 'line 1: "peak_ram_bytes" must be a number from 0 up, not -1'),
        (b"900", b"NaN", 'line 1: "peak_ram_bytes"'),
        (b'"client": 4', b'"client": "4"', 'line 2: "client"'),
        (b"900", b"9 0", "line 1: this is not JSON"),
    ],
)
def test_bad_line_is_named(log, tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        read_after(lambda data: data.replace(old, new), tmp_path)


def test_summary_has_means_and_peaks(log):
    (summary,) = log.summaries()
    assert (summary.calls, summary.mean_seconds, summary.mean_cpu_load) == (2, 3, 0.75)
    assert (summary.peak_ram_bytes, summary.peak_vram_bytes) == (900, 8)
