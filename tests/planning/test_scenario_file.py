from pathlib import Path

import pytest

import umbel


def scenario(text):
    Path("s.toml").write_bytes(text.encode())
    return "s.toml"


def test_format_1_is_read_and_flags_go_before_it():
    file = scenario(
        '\ufeffformat = 1\r\nexamples = 1e6\r\nexample-size = "2kB"\r\nbandwidth = "20MHz"\r\n'
        'snr = 5\r\nsnr_up = "-3dB"\r\ngamma = 0.5\r\nchannel = "jensen"\r\n'
    )
    assert umbel.plan(file, bandwidth="1e6").scenario == umbel.Scenario(
        channel="jensen",
        examples=10**6,
        example_bits=16_000,
        bandwidth_hz=1e6,
        snr_up_db=-3,
        snr_down_db=5,
        gamma=0.5,
    )
    assert umbel.plan(file, snr=7).scenario.snr_up_db == 7


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bandwidth": -1}, '--bandwidth is "-1"; give a bandwidth above zero'),
        ({"gap": 1}, '--gap is "1"; give a number above 0 and below 1'),
        ({"local_accuracy": 0}, "--local-accuracy is"),
        ({"regularization": float("nan")}, "--regularization is"),
        ({"examples": 2.5}, "--examples is"),
        ({"gamma": 1.5}, "--gamma is"),
        ({"snr": "loud"}, "--snr is"),
        ({"channel": "rayleigh"}, "choose retransmit, jensen or blocks"),
        ({"bandwith": 1}, 'no setting "bandwith"; did you mean "bandwidth"'),
        ({"label": "y"}, "--label has no use without --data"),
        ({"coherence": 1}, "--coherence has no use"),
        ({"channel": "jensen", "check": True}, "mean is infinite"),
        ({"channel": "blocks", "fleet": "phones"}, "blocks is for equal devices"),
        ({"example_size": 1e99, "bandwidth": 1e-20}, "look at their units"),
    ],
)
def test_bad_setting_is_refused_by_name(settings, message):
    with pytest.raises(umbel.InputError, match=message):
        umbel.plan(**settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bandwith = 1", 's.toml has the unknown key "bandwith"; did you mean "bandwidth"'),
        ("bandwidth = -5", 'bandwidth of s.toml is "-5"'),
        ("format = 2", "upgrade Umbel"),
        ('[[device]]\nname = "a"', "write --fleet s.toml"),
    ],
)
def test_bad_file_is_refused_by_name(text, message):
    with pytest.raises(umbel.InputError, match=message):
        umbel.plan(scenario(text))
