"""From labelled texts to their activations, with every check that needs no model made first."""

import logging
from collections.abc import Sequence
from typing import Any

from sklearn.base import is_regressor

from layerprobe import workers
from layerprobe.analysis.sweep.protocol import Protocol, make_protocol
from layerprobe.data.examples import Examples
from layerprobe.hooks.activations import Activations
from layerprobe.hooks.capture import capture
from layerprobe.hooks.model import load_model, untrained
from layerprobe.probes.crossfit import checked_probe
from layerprobe.texts import as_string
lazy from layerprobe.analysis.sweep.result import SweepResult
lazy from layerprobe.analysis.sweep.study import check_extras, sweep

log = logging.getLogger(__name__)

Options = dict[str, Any]


def protocol_of(examples: Examples, fitting: Options) -> Protocol:
    splitting = {name: fitting[name] for name in fitting.keys() & {"folds", "test_size", "seed"}}
    numeric, texts = (
        is_regressor(checked_probe(fitting.get("probe", "logistic"), 0)),
        list(map(as_string, examples.texts)),
    )
    with examples.as_in_source():
        return make_protocol(examples.labels, [texts], examples.groups, examples.split, **splitting, numeric=numeric)


def captured(
    sets: Sequence[Examples], loading: Options, capturing: Options, fitting: Options | None
) -> list[Activations]:
    """The model is let go afterwards: fitting has a use for its memory."""
    for examples in sets if fitting is not None else ():
        protocol_of(examples, fitting or {})
        if workers.is_main():
            log.info(
                "Probing %d rows of %r for %r.",
                len(examples),
                *map(examples.settings.get, ("text_column", "label_column")),
            )
    model, found = load_model(**loading), []
    if fitting and fitting.get("sample_k") and capturing.get("site") != "z":  # the heads together may be wider
        fitting["sample_k"].check_width(model.config.hidden_size)
    for examples in sets:
        with examples.as_in_source():
            found.append(capture(model, examples, **capturing))
    return found


def sweep_examples(
    examples: Examples, loading: Options, capturing: Options, fitting: Options, random_weights: bool = False
) -> SweepResult:
    estimator = checked_probe(fitting.get("probe", "logistic"), 0, fitting.get("class_weight"))
    check_extras(estimator, examples.spans is not None, *map(fitting.get, ("sample_k", "selectivity", "mdl")))
    (activations,), baseline = captured([examples], loading, capturing, fitting), None
    with examples.as_in_source():
        if random_weights:
            baseline = capture(untrained(load_model(**loading), fitting["seed"]), examples, **capturing)
        return sweep(activations, examples, untrained=baseline, **fitting)
