"""Arranges a plan's firmware as a library that both the Arduino IDE and PlatformIO accept.

Both compile every source file in a library, and a board runs only one node. So each node is a
header here, and each example has a C file of one line that includes its own.
"""

import json
from string import Template

import numpy as np

from umbel.splitting.firmware.c_text import row
from umbel.splitting.firmware.codegen import node_names, packaged_files, sensor_of_input
from umbel.splitting.plan.plan import AnyPlan

_NAME, _VERSION = "UmbelSplit", "1.0.0"
_SUMMARY = "The nodes of one neural network, split by Umbel."


def as_library(plan: AnyPlan, texts: dict[str, str]) -> dict[str, str]:
    """Return the library's files by path, given the plain firmware's files by name."""
    arduino, sensors = packaged_files("arduino"), sensor_of_input(plan)
    headers = {name: text for name, text in (texts | arduino).items() if name.endswith(".h")}
    library = {f"src/{name}": text for name, text in headers.items()}
    for number, name in enumerate(node_names(plan)):
        edges = np.flatnonzero(np.diff(sensors == number, prepend=False, append=False))
        sketch = Template(arduino["sink.ino.in" if name == "sink" else "node.ino.in"]).substitute(
            number=number,
            count=np.count_nonzero(sensors == number),
            runs=row(map(tuple, edges.reshape(-1, 2).tolist() or [[0, 0]])),
        )
        library[f"src/umbel_{name}.h"] = texts[f"{name}.c"]
        library[f"examples/{name}/{name}.ino"] = sketch
        library[f"examples/{name}/firmware.c"] = f"#include <umbel_{name}.h>\n"
    properties = {
        "name": _NAME,
        "version": _VERSION,
        "author": "Umbel",
        "maintainer": "Umbel",
        "sentence": _SUMMARY,
        "paragraph": "Flash each example to a board of its own.",
        "category": "Data Processing",
        "url": "",
        "architectures": "*",
        "includes": "umbel.h",
    }
    library["library.properties"] = "".join(f"{key}={text}\n" for key, text in properties.items())
    manifest = {"name": _NAME, "version": _VERSION, "description": _SUMMARY, "headers": "umbel.h"}
    return library | {"library.json": json.dumps(manifest, indent=2) + "\n"}
