"""Stop before pip does, if the versions in constraints.txt have no wheels for this Python."""

import platform
import sys


def objection(version: "tuple[int, ...]", system: str, machine: str) -> "str | None":
    if not (3, 11) <= version[:2] <= (3, 14):
        got = ".".join(map(str, version))
        return (
            f"the pinned packages need Python 3.11 to 3.14, got {got}. "
            "Name another, as in: make book PYTHON=python3.13"
        )
    if (system, machine.lower()) in [("Darwin", "x86_64"), ("Windows", "arm64")]:
        return (
            f"the pinned packages have no wheels for Intel Macs or Windows on Arm, got {system} on "
            f"{machine}. Use another machine or, on Apple silicon, an arm64 build of Python."
        )
    return None


if __name__ == "__main__":
    sys.exit(objection(sys.version_info[:3], platform.system(), platform.machine()))
