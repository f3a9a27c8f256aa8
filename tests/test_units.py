import pytest
from hypothesis import given
from hypothesis import strategies as st

from umbel import InputError, units
from umbel.units import (
    format_bytes,
    format_seconds,
    parse_bytes,
    parse_rate,
    parse_seconds,
    parse_share,
)


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("3GB", 3_000_000_000),
        ("512 MiB", 512 * 2**20),
        (" 1.5\N{NO-BREAK SPACE}gb ", 1_500_000_000),
        ("2G", 2_000_000_000),
        ("4.1GB", 4_100_000_000),
        ("1e9", 1_000_000_000),
        (4096, 4096),
    ],
)
def test_sizes_are_read_as_people_type_them(text, count):
    assert parse_bytes(text, "--memory") == count


@pytest.mark.parametrize("text", ["", "GB", "0", "-1GB", "1,5GB", "3 Gbit", "inf", "1GB 2GB"])
def test_bad_size_is_refused_by_its_flag(text):
    with pytest.raises(InputError, match=f'--memory is "{text}"'):
        parse_bytes(text, "--memory")


@given(st.integers(1, 10**12 - 10**9))
def test_written_size_reads_back_to_three_digits(count):
    assert parse_bytes(format_bytes(count), "size") == pytest.approx(count, rel=0.005)


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0.0123, "12.3 ms"), (0.9999, "1 s"), (61, "61 s"), (125, "2 min 5 s"), (7300, "2 h 1 min")],
)
def test_duration_takes_the_unit_that_suits_it(seconds, text):
    assert format_seconds(seconds) == text


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        *((parse_seconds, text, 0.2) for text in ("200ms", "0.2", 0.2, "2e5 us", " .2 S ")),
        (parse_seconds, "1.5 h", 5400),
        *((parse_rate, text, 8e6) for text in ("8Mbit/s", "8 Mbps", "8Mb/s", "1 MB/s", 8_000_000)),
        (parse_rate, "1 KiB/s", 8192),
        *((parse_share, text, 0.05) for text in ("5%", "5 %", 0.05)),
    ],
)
def test_times_rates_and_shares_are_read_as_people_type_them(parse, text, value):
    assert parse(text, "it") == value


@pytest.mark.parametrize("parse", [parse_seconds, parse_rate, parse_share])
@pytest.mark.parametrize("text", ["", "-1", "nan", "inf", "5 furlongs", "1,5", True])
def test_anything_else_is_refused_by_name(parse, text):
    with pytest.raises(InputError, match=r"^--flag is"):
        parse(text, "--flag")


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (units.parse_bits, "100kbit", 1e5),
        (units.parse_bits, "1.5 kB", 12_000),
        (units.parse_bits, "1Mb", 1e6),
        (units.parse_hertz, "2.4 GHz", 2.4e9),
        (units.parse_decibels, "\N{MINUS SIGN}3 dB", -3),
    ],
)
def test_radio_quantities_are_read(parse, text, value):
    assert parse(text, "--flag") == value
