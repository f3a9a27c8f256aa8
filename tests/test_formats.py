import sys
import tomllib
from pathlib import Path

import pytest

import umbel
from umbel import InputError, formats
from umbel.flower.app.project import read_config


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a = " + "[" * 1000 + "]" * 1000, "nested too deeply"),
        ("a = " + "{a = " * 10**5, "nested too deeply"),
        ("a = " + ("{" + "a." * 99 + "a = ") * 200 + "1" + "}" * 200, "nested too deeply"),
        ("a." * 10**6 + "a = 1", "dotted key of over 100 parts"),
        ("[" + '"a" . ' * 10**5 + "a]", "dotted key of over 100 parts"),
        ("a = " + "9" * 5000, "over 4,300 digits"),
        ("a = 0x" + "f" * 5000, "over 4,300 digits"),
        ("a =\N{NO-BREAK SPACE}1", "line 1.*no-break space"),
        ("a = 1\nb = \N{LEFT DOUBLE QUOTATION MARK}x", "line 2.*left double quotation mark"),
    ],
    ids=lambda text: text[:12],
)
def test_toml_that_cannot_be_used_is_refused_with_its_cause(text, cause):
    Path("a.toml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=cause):
        formats.read_toml(Path("a.toml"))


def test_nesting_up_to_the_limit_is_read():
    assert read_config("a." * 99 + "a=1", "--run-config") == {"a." * 99 + "a": 1}
    assert formats.parse_json("[" * 100 + "]" * 100)
    for depth, cause in ((102, "layer 1 of .assignment"), (10**5, "nested too deeply")):
        Path("plan.json").write_text("[" * depth + "]" * depth)
        with pytest.raises(InputError, match=cause):
            umbel.cost_split("plan.json")


def test_marks_in_strings_and_comments_are_not_counted():
    marks = ".a.[{,=" * 200_000
    text = f"# {marks}\na = '{marks}'\nb = \"\\\"{marks}\"\nc = '''\n'{marks}''''\n"
    text += f'd = """\n"\\"""{marks}\\\n""""\n'
    assert formats.parse_toml(text) == tomllib.loads(text)


def test_fleet_is_refused_at_every_depth_around_the_limit_of_recursion():
    limit = sys.getrecursionlimit()
    for depth in range(limit - 150, limit + 1):
        keys = [".".join("a" * min(100, left)) for left in range(depth, 0, -100)]
        value = "".join(f"{{{key} = " for key in keys) + "1" + "}" * len(keys)
        Path("fleet.toml").write_text(f'[device]\nname = "a"\nram = {value}')
        with pytest.raises(InputError, match=r"give a size|nested too deeply"):
            umbel.describe_fleet("fleet.toml")
