"""The flags that `umbel plan` and `umbel cocoa` share. Each is None unless it is given."""

from collections.abc import Mapping
from typing import Annotated, Any

from typer import Option


def text_option(metavar: str, purpose: str, default: str = "") -> Any:
    """Declare a flag whose help shows `default`, which the Python function applies."""
    text = f"{purpose}  [default: {default}]" if default else purpose
    return Option(metavar=metavar, help=text)


def given(arguments: Mapping[str, Any], *others: str) -> dict[str, Any]:
    """Return the flags that the user gave, except those named in `others`."""
    return {name: v for name, v in arguments.items() if v is not None and name not in others}


Text = str | None
Channel = Annotated[Text, text_option("NAME", "retransmit, jensen or blocks.", "retransmit")]
Coherence = Annotated[Text, text_option("TIME", "The length of a fading block.", "10ms")]
ExampleSize = Annotated[Text, text_option("BITS", "0 if the devices have them already.")]
UpdateSize = Annotated[Text, text_option("BITS", "What a device uploads in a round.")]
ModelSize = Annotated[Text, text_option("BITS", "What the server sends back.")]
Bandwidth = Annotated[Text, text_option("HZ", "The band that all devices share.", "10MHz")]
Snr = Annotated[Text, text_option("DB", "The mean SNR, both ways.", "10dB")]
SnrUp = Annotated[Text, text_option("DB", "From a device to the server.")]
SnrDown = Annotated[Text, text_option("DB", "From the server to a device.")]
Regularization = Annotated[
    Text, text_option("L", "The weight of |w|^2 / 2.", "1/N for N scaled examples, else 0.01")
]
ComputeCost = Annotated[Text, text_option("SECONDS", "For one example in one pass.", "1e-6")]

Positive = Annotated[Text, text_option("LABEL", "One class against all others.")]
Loss = Annotated[Text, text_option("NAME", "ridge, logistic or hinge.", "by the labels")]
Solver = Annotated[Text, text_option("NAME", "What a device runs: sdca or gradient.", "sdca")]
Passes = Annotated[
    int | None, text_option("N", "Over a device's examples in a round.", "1, or 100 for gradient")
]
Momentum = Annotated[
    bool | None,
    Option(
        "--momentum/--no-momentum",
        help="At the server.  [default: if badly conditioned]",
        show_default=False,
    ),
]
Intercept = Annotated[
    bool | None,
    Option(
        "--intercept/--no-intercept",
        help="Add a constant feature.  [default: on]",
        show_default=False,
    ),
]
Scale = Annotated[
    bool | None,
    Option(
        "--scale/--no-scale",
        help="Standardise the columns; the weights undo it.  [default: where they need it]",
        show_default=False,
    ),
]
Seed = Annotated[int | None, text_option("S", "The same seed gives the same result.", "0")]
