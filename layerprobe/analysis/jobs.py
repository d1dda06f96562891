"""Whole studies from a file to a folder, with every check that needs no model made first."""

import logging
from pathlib import Path
from typing import Any

from layerprobe import workers
from layerprobe.analysis.protocol import make_protocol
from layerprobe.analysis.sweep import sweep
from layerprobe.analysis.sweep_result import SweepResult
from layerprobe.data.examples import Examples
from layerprobe.hooks.activations import Activations
from layerprobe.hooks.capture import capture
from layerprobe.hooks.model import load_model
from layerprobe.texts import as_string

log = logging.getLogger(__name__)

Options = dict[str, Any]


def capture_examples(examples: Examples, loading: Options, capturing: Options) -> Activations:
    with examples.as_in_source():
        return capture(load_model(**loading, lazy=True), examples.texts, **capturing)


def sweep_examples(
    examples: Examples, out: Path, loading: Options, capturing: Options, fitting: Options
) -> SweepResult:
    SweepResult.check_folder(out)
    if workers.is_main():
        log.info(
            "Probing %d rows of %r for %r.",
            len(examples),
            *(examples.settings[f"{r}_column"] for r in ("text", "label")),
        )
    splitting = {name: fitting[name] for name in ("folds", "test_size", "seed")}
    with examples.as_in_source():
        make_protocol(
            examples.labels, [list(map(as_string, examples.texts))], examples.groups, examples.split, **splitting
        )
        model = load_model(**loading, lazy=True)
        if fitting["sample_k"] and capturing["site"] != "z":  # the heads together may be wider
            fitting["sample_k"].check_width(model.config.hidden_size)
        activations = capture(model, examples.texts, **capturing)
        del model  # fitting has a use for its memory
        result = sweep(activations, examples, **fitting)
    result.save(out)
    return result
