from typing import Annotated

import pytest
from pydantic import BaseModel, Field, model_validator

from umbel import InputError
from umbel.units import whole_number
from umbel.validation import InputModel, Rate, Text, parsed_by, validate


class Antenna(BaseModel, extra="forbid"):
    gain: Annotated[float, Field(ge=0)]


class Radio(InputModel):
    name: Text
    rate_bps: Rate | None = Field(None, alias="rate")
    retries: Annotated[int, parsed_by(whole_number, maximum=9)] = 3
    antennas: list[Antenna] = Field([], max_length=2)

    @model_validator(mode="after")
    def _needs_a_rate_to_retry(self):
        if self.retries > 3 and self.rate_bps is None:
            raise ValueError("retries without a rate; give one")
        return self


def refusal(table, **options):
    with pytest.raises(InputError) as caught:
        validate(Radio, table, "a.toml", **options)
    return str(caught.value)


def test_quantities_are_parsed_and_defaults_are_not_among_the_given_fields():
    radio = validate(Radio, {"name": "a", "rate": "1 kB/s"}, "a.toml")
    assert radio.given_fields() == {"name": "a", "rate_bps": 8000}
    assert radio.retries == 3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rate": "fast"}, 'rate of a.toml is "fast"; give a rate above zero, such as "5Mbit/s"'),
        ({"retries": 10}, "retries of a.toml is 10; give a whole number from 1 to 9"),
        ({"retries": 4}, "a.toml retries without a rate; give one"),
        ({"rat": 1}, 'a.toml has the unknown key "rat"; did you mean "rate"?'),
        ({"x": 1}, 'a.toml has the unknown key "x"; it may have name, rate, retries, antennas'),
        ({"antennas": [{}]}, 'antennas.0 of a.toml needs the key "gain"'),
        ({"antennas": [{"gain": 1, "x": 1}]}, 'antennas.0 of a.toml has the unknown key "x"'),
        ({"antennas": [5]}, "antennas.0 of a.toml is 5; it should be a table of keys and values"),
        (
            {"antennas": [{"gain": -1}]},
            "antennas.0.gain of a.toml is -1; it should be greater than or equal to 0",
        ),
    ],
)
def test_error_names_the_key_the_value_and_the_fix(keys, message):
    assert refusal({"name": "a"} | keys) == message


def test_misspelt_required_key_is_reported_as_unknown_and_not_as_missing():
    assert 'did you mean "name"' in refusal({"nmae": "a"})


def test_key_can_be_named_as_a_flag():
    assert refusal({"name": 5}, name_key="--{}".format).startswith("--name is 5; ")


def test_advice_follows_a_cause_from_pydantic():
    assert refusal({}, advice="write it again") == 'a.toml needs the key "name"; write it again'


def test_long_list_is_abridged():
    assert len(refusal({"name": "a", "antennas": [{"gain": 1}] * 1000})) < 200
