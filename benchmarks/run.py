"""Times every feature through the API and the command line, beside the best alternative. See docs/performance.md."""

import tempfile
from pathlib import Path

import analyses
import capture
import confidence
import edits
import fitting
import numpy as np
import pandas as pd
import pathways
import routing
import surprisal
import torch
import training
from common import LAYERPROBE, Bench, describe_machine, measured, parser, peak_flops, start_up, timed_process

import layerprobe as lp

SUITES = {
    "capture": capture.cases,
    "cities": fitting.cities,
    "fitting": fitting.cases,
    "words": fitting.words,
    "analyses": analyses.cases,
    "surprisal": surprisal.cases,
    "edits": edits.cases,
    "confidence": confidence.cases,
    "pathways": pathways.cases,
    "lens": training.tuned_lens,
    "training": training.cases,
    "routing": routing.cases,
}

_QUICK = 5  # seconds


def at_best_size(peer):
    """From batches of 8 and 32, on in steps of four while that gains a tenth. Returns the size and its measure."""
    tried = {size: measured(peer, size) for size in (8, 32)}
    if tried[8].seconds < _QUICK:  # with few rows, both of those may be one batch
        tried[2] = measured(peer, 2)
    other, size = sorted((8, 32), key=lambda own: -tried[own].seconds)
    while tried[size].seconds < 0.9 * tried[other].seconds and 2 <= (further := size**2 // other) <= 2048:
        try:
            tried[further] = tried.get(further) or measured(peer, further)
        except torch.OutOfMemoryError:
            break
        other, size = size, further
    return min(tried.items(), key=lambda pair: pair[1].seconds)


def row_for(case, bench, with_cli):
    if bench.gpu:  # to warm up
        case.ours()
        for peer in case.peers.values():
            peer(32)
    ours, peers, sizes = measured(case.ours), {}, {}
    for name, peer in case.peers.items():
        sizes[name], peers[name] = at_best_size(peer) if case.batched else (None, measured(peer, None))
    name, best = min(peers.items(), key=lambda pair: pair[1].seconds)
    row = {"feature": case.feature, "input": case.input, "API s": ours.seconds, "API GB": ours.memory}
    row |= {"peer": name, "peer s": best.seconds, "peer GB": best.memory, "ratio": best.seconds / ours.seconds}
    row |= {"gap": case.gap(ours.outcome, best.outcome), "GFLOP": case.flops and case.flops / 1e9}
    row |= {"other peers": ", ".join(f"{other} {own.seconds:.3g} s" for other, own in peers.items() if other != name)}
    if case.command and with_cli and not bench.gpu:
        with tempfile.TemporaryDirectory() as store:
            row["CLI s"], row["CLI GB"], _ = timed_process(LAYERPROBE, *case.command, LAYERPROBE_STORE=store)
        row["CLI ratio"] = (best.seconds + start_up(case.loads, "scikit-learn" in name)) / row["CLI s"]
    return row | {"goal": case.goal, "peer scaled": best.is_scaled, "peer batch": sizes[name]}


def markdown(table, peak):
    """For docs/performance.md. A ratio is bold if it misses its goal."""

    def cost(row, who):
        seconds = float(f"{row[f'{who} s']:.3g}")
        return "" if pd.isna(seconds) else f"{seconds:,g} s, {row[f'{who} GB']:.1f} GB"

    def times(ratio, goal=0):
        return "" if pd.isna(ratio) else f"**{ratio:.1f}**" if ratio < goal else f"{ratio:.1f}"

    lines = [
        ["Feature", "Input", "Peer", "API", "Times as fast", "Limit", "CLI", "Times as fast"],
        ["---"] * 2 + ["--:"] * 6,
    ]
    table = table.reindex(columns=[*table.columns.union(["CLI s", "CLI ratio"])])
    for _, rows in table.groupby("feature", sort=False):
        for row in rows.to_dict("records"):
            limit = row["peer s"] * peak / (row["GFLOP"] or np.nan)
            api = [
                "≈" * row["peer scaled"] + cost(row, "peer"),
                cost(row, "API"),
                times(row["ratio"], row["goal"]),
                times(limit),
            ]
            lines.append([row["feature"], row["input"], *api, cost(row, "CLI"), times(row["CLI ratio"], row["goal"])])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("suites", nargs="*", choices=SUITES, help="by default all")
    arguments.add_argument("--scales", type=int, nargs="+", default=[1, 10], help="multiples of the usual size")
    arguments.add_argument("--gpu", action="store_true", help="run random models of 7B shape in bfloat16 on CUDA")
    arguments.add_argument("--no-cli", action="store_true")
    arguments.add_argument("--store", help="keeps the activations that the fitting suites start from")
    arguments.add_argument("--out", type=Path, default=Path("out/benchmarks.csv"))
    options, rows, peak = arguments.parse_args(), [], 0
    for name in vars(lp).copy():  # start-up counts in the command line's time, and no peer's counts at all
        getattr(lp, name)
    describe_machine()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for suite in options.suites or SUITES:
        for scale in options.scales:
            peak = max(peak, peak_flops(options.gpu) / 1e9)  # one slow moment would lower every limit
            with tempfile.TemporaryDirectory() as scratch:
                bench = Bench(options.data, scale, options.gpu, Path(scratch), options.store or f"{scratch}/store")
                for case in SUITES[suite](bench):
                    rows.append(row_for(case, bench, not options.no_cli))
                    print(
                        pd.DataFrame(rows[-1:]).to_csv(index=False, header=len(rows) == 1, float_format="%.3g"),
                        end="",
                        flush=True,
                    )
                    pd.DataFrame(rows).to_csv(options.out, index=False, float_format="%.3g")
    print(markdown(pd.DataFrame(rows), peak), f"The best matrix-product rate: {peak:.0f} GFLOP/s", sep="\n")


if __name__ == "__main__":
    main()
