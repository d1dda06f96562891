"""`layerprobe demo` from start to exit, against lmprobe's plain sweep of the same statements."""

import sys
import tempfile

from common import LAYERPROBE, MODEL, describe_machine, show, timed_process

from layerprobe.data.samples import CITIES

LMPROBE = f"""
import csv
from lmprobe import Probe

rows = list(csv.DictReader(open({str(CITIES)!r})))
test = [row for number, row in enumerate(rows) if number // 2 % 4 == 0]
train = [row for number, row in enumerate(rows) if number // 2 % 4]
true, false = (sorted((r["statement"] for r in train if r["label"] == label), key=len) for label in ("true", "false"))
test.sort(key=lambda row: len(row["statement"]))
sweep = Probe.sweep_layers({MODEL!r}, true, false, device="cpu", batch_size=32, dtype="float32")
texts = [row["statement"] for row in test]
print("lmprobe's best accuracy:", max(sweep.score(texts, [int(row["label"] == "true") for row in test]).values()))
"""


def main():
    describe_machine()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        demo = [LAYERPROBE, "demo", "--out", f"{scratch}/out", "--store", f"{scratch}/store"]
        commands = {
            "layerprobe demo": demo,
            "the same, repeated": demo,
            "lmprobe": [sys.executable, "-c", LMPROBE],
            "layerprobe --help": [LAYERPROBE, "--help"],
        }
        for name, command in commands.items():
            seconds, memory, output = timed_process(*command, LMPROBE_CACHE_DIR=f"{scratch}/lmprobe")
            print(output.splitlines()[0])
            rows.append({"command": name, "seconds": seconds, "peak GB": memory})
    show(rows)


if __name__ == "__main__":
    main()
