"""Makes the installed Flower pass for another version, in processes that have it on their path."""

import os
import shutil
from pathlib import Path

import flwr


def other_flower(version, changes=None):
    """The PYTHONPATH of that Flower. `changes` has code to append to its files, by their names."""
    site = Path(f"flower-{version}").absolute()
    (info := site / f"flwr-{version}.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: flwr\nVersion: {version}\n")
    if changes:
        shutil.copytree(Path(flwr.__file__).parent, site / "flwr")
        for name, code in changes.items():
            with (site / "flwr" / name).open("a") as file:
                file.write(f"\n{code}\n")
    return os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
