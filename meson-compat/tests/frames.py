"""Writes a capture to forward, or checks the one that came out.

Usage: frames.py write|check FILE
"""

import random
import struct
import sys
from pathlib import Path

FILE_HEADER = struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 1)
RECORD = struct.Struct("<IIII")


def generate_frames() -> list[bytes]:
    """Returns more frames than a ring holds, with jumbo frames that DPDK chains."""
    generator = random.Random(1)
    sizes = [14, 60, 61, 64, 333, 1514, 2049, 9000]
    return [
        generator.randbytes(size)
        for size in generator.choices(sizes, [9] * 6 + [1, 1], k=20000)
    ]


def read_frames(path: Path) -> list[bytes]:
    data, offset, found = path.read_bytes(), len(FILE_HEADER), []
    while offset < len(data):
        size = RECORD.unpack_from(data, offset)[2]
        offset += RECORD.size + size
        found.append(data[offset - size : offset])
    return found


def main(action: str, path: Path) -> None:
    if action == "write":
        records = (
            RECORD.pack(0, 0, len(frame), len(frame)) + frame
            for frame in generate_frames()
        )
        path.write_bytes(FILE_HEADER + b"".join(records))
    elif read_frames(path) != [
        frame[6:12] + frame[:6] + frame[12:] for frame in generate_frames()
    ]:
        sys.exit(f"{path} does not hold every frame, swapped and in order")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
