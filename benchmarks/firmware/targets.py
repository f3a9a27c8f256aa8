"""Runs a folder of firmware on this machine, and replays the packets to one node in an emulator."""

import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from umbel.splitting.packets import Packet

HERE = Path(__file__).parent
_STRICT = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
_QEMU = ["qemu-system-arm", "-nographic", "-nic", "none", "-semihosting"]
_ARM_LINKING = ["-nostartfiles", "--specs=nano.specs", f"-T{HERE / 'cortex.ld'}", "-emain"]


class Target(NamedTuple):
    """A processor: the prefix of its tools, its flags, and the command that emulates it."""

    tools: str
    flags: list[str]
    linking: list[str]
    emulator: list[str]


TARGETS = {
    "atmega128": Target(
        "avr-", ["-mmcu=atmega128"], [], ["simavr", "-m", "atmega128", "-f", "7372800"]
    ),
    "cortex-m0": Target(
        "arm-none-eabi-",
        ["-mcpu=cortex-m0", "-mthumb"],
        _ARM_LINKING,
        [
            *(*_QEMU, "-machine", "microbit"),
            *("-global", "nrf51-soc.sram-size=0x40000", "-global", "nrf51-soc.flash-size=0x400000"),
            "-kernel",
        ],
    ),
    "cortex-m4": Target(
        "arm-none-eabi-",
        ["-mcpu=cortex-m4", "-mthumb"],
        _ARM_LINKING,
        [*_QEMU, "-machine", "mps2-an386", "-kernel"],
    ),
}


class Replay(NamedTuple):
    """What one node did in an emulator, and the memory that it took without an application."""

    sent: list[bytes]
    outputs: list[bytes]
    flash_bytes: int
    static_bytes: int
    stack_bytes: int


def call(*command: object, **options: Any) -> subprocess.CompletedProcess[str]:
    """Run a command, and raise an error with its output if it fails."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {(done.stdout + done.stderr)[-2000:]}")
    return done


def run_on_host(folder: Path, inputs: Any, loss: float = 0) -> tuple[Any, list[bytes]]:
    """Run the folder's `host` on rows of inputs. Returns the outputs, and all packets in order."""
    text = "\n".join(" ".join(f"{value:.9g}" for value in row.flat) for row in inputs)
    done = call(folder / "host", loss, "trace", input=text)
    outputs = np.array([line.split() for line in done.stdout.splitlines()], float)
    return outputs, list(map(bytes.fromhex, done.stderr.split()))


def sender_of(packet: bytes) -> int:
    """Return the number of the node that sent a packet."""
    decoded = Packet.decode(packet)
    assert decoded
    return decoded.sender


def replay(target: Target, source: Path, heard: Sequence[bytes], readings: Any) -> Replay:
    """Build a node's C file for the target, and play the other nodes' packets to it.

    `readings` has a row for each round, with the values that the node senses.
    """
    folder, is_sink = source.parent, source.stem == "sink"
    (folder / "packets.bin").write_bytes(b"".join(bytes([len(p)]) + p for p in [*heard, b""]))
    (folder / "recording.h").write_text(
        f"#define ROUNDS {len(readings)}\n#define SENSED {readings.shape[1]}\n"
        f'#define PACKETS "{folder / "packets.bin"}"\n'
        f"const umbel_value readings[] RECORDED = {{{','.join(map(str, [*readings.flat, 0]))}}};\n"
    )
    gcc = [f"{target.tools}gcc", *target.flags, "-Os", f"-I{folder}", f"-DIS_SINK={int(is_sink)}"]
    node, bare, program = (folder / name for name in ("node.o", "bare.elf", "replay.elf"))
    call(*gcc, *_STRICT, "-c", source, "-o", node)
    call(*gcc, *target.linking, HERE / "bare.c", node, "-lm", "-o", bare)
    if re.search(r"\b(malloc|calloc|realloc)\b", call(f"{target.tools}nm", bare).stdout):
        raise RuntimeError(f"{source} uses the heap")
    text, data, bss = map(int, call(f"{target.tools}size", bare).stdout.split()[6:9])
    call(*gcc, *target.linking, "-std=gnu99", HERE / "replay.c", node, "-lm", "-o", program)
    printed = call(*target.emulator, program, stdin=subprocess.DEVNULL, timeout=120).stderr
    printed = re.sub(r"\n|\x1b\[\d+m", "", printed)  # simavr colours lines, and wraps long ones
    sent, outputs, (stack,) = (
        [bytes.fromhex(line) for line in re.findall(mark + "([0-9a-f]+)", printed)]
        for mark in ">=#"
    )
    return Replay(sent, outputs, text + data, data + bss, int.from_bytes(stack, "little"))
