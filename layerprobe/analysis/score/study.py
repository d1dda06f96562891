"""From raw texts to a saved probe's calibrated probabilities."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from layerprobe.analysis.metrics import Bootstrap
from layerprobe.analysis.result import SCORE_COLUMNS, digest, run_record
from layerprobe.analysis.score.pieces import scored_pieces, words_of
from layerprobe.analysis.score.result import ScoreResult
from layerprobe.analysis.sweep.result import SweepResult
from layerprobe.analysis.sweep.saved import SavedProbe
from layerprobe.analysis.sweep.tasks import with_rare
from layerprobe.data.examples import Examples
from layerprobe.data.tables import plain_name
from layerprobe.errors import InputError, RowError, listing, renumbered
from layerprobe.hooks.capture import capture
from layerprobe.hooks.model import Model, load_model
from layerprobe.hooks.tokens import Span
from layerprobe.probes.splits import linked_groups
from layerprobe.texts import Text, as_string, check_texts, content, listed


def score(
    probe: SweepResult | str | Path,
    texts: Any,
    *,
    model: Model | str | None = None,
    highlight: int = 10,
    truncate: bool = False,
    store: str | Path | None = None,
    **loading: Any,
) -> ScoreResult:
    """Run the model up to a saved probe's layer, and give that probe's calibrated predictions.

    Args:
        probe: A sweep's result, or its folder.
        texts: One or more; or the result of :func:`read_examples`, whose labels are then scored too. A probe for
            words gets each word of each text, unless examples bring their spans.
        model: By default the one that the probe names. One that gives other states is refused.
        highlight: How many of the texts to colour token by token.
        truncate: Cut over-long texts, instead of refusing them.
        store: A folder that keeps the activations.
        loading: Arguments of :func:`load_model`, such as ``device``.
    """
    saved = SavedProbe.load(probe) if isinstance(probe, str | Path) else getattr(probe, "fitted", probe)
    if not isinstance(saved, SavedProbe):
        raise InputError("Give a sweep's result or folder. Only a linear probe on unedited states of texts is saved.")
    known, examples = saved.settings, texts if isinstance(texts, Examples) else None
    texts, spans = (
        (examples.texts, examples.spans) if examples else ([texts] if isinstance(texts, str) else listed(texts), None)
    )
    check_texts(texts)
    if not known["chat"] and (chats := [row for row, text in enumerate(texts) if not isinstance(text, str)]):
        raise RowError("A chat, though the probe was fitted on plain texts,", chats, "Give plain texts.")
    if bool(spans) != known["spans"] and (spans or (examples and examples.labels)):
        kinds = ("whole texts", "words or spans")[:: -1 if known["spans"] else 1]
        raise InputError("This probe reads {0}, and these examples are {1}. Give {0}.".format(*kinds))
    labels = _labels(examples, known["classes"] + known["rare"]) if examples and examples.labels else None
    loaded, owners = _model(known, model, loading), list(range(len(texts)))
    if known["spans"] and not spans:
        owners, spans = words_of(loaded, texts, known)
    reading = {name: known[name] for name in ("site", "template", "chat", "max_length")}
    read: Any = partial(capture, loaded, layers=known["layer"], truncate=truncate, store=store, **reading)
    pooling, rows = known["pooling"], [texts[row] for row in owners]
    with renumbered(owners):
        position = int(pooling) if isinstance(pooling, str) and pooling[-1].isdigit() else pooling
        outputs = saved.predict(loaded, acts := read(rows, position=position, spans=spans))

    predictions = pd.DataFrame({"example": owners} | _columns(outputs, known["classes"]))
    if examples is not None:
        predictions.insert(1, "source", np.array(examples.table.numbers)[owners])
    if labels is not None:
        predictions["label"] = examples.labels  # type: ignore[union-attr]
    if spans:
        predictions["start"], predictions["stop"] = np.transpose(spans)
        predictions["word"] = [content(text)[start:stop] for text, (start, stop) in zip(rows, spans, strict=True)]
    predictions["text"] = list(map(as_string, rows))
    frames = {"predictions": predictions}
    if highlight > 0 and not isinstance(pooling, list):

        def per_token(own: list[Text], places: list[Span]) -> np.ndarray:
            return saved.predict(loaded, read(own, spans=places, truncate=True))

        frames["tokens"] = scored_pieces(loaded, known, rows, spans, outputs, per_token, highlight)
    notes = [f"{cut:,} texts were truncated."] if (cut := acts.settings["truncated"]) else []
    run = run_record("score", known | loaded.settings() | {"n_scored": len(rows)}, digest(rows), notes)
    return ScoreResult(_table(outputs, labels, known, linked_groups(len(rows), predictions.text)), run, frames)


def _model(known: dict[str, Any], given: Model | str | None, loading: dict[str, Any]) -> Model:
    recorded = {"source": known["model"], "revision": known["revision"], "dtype": known["dtype"]}
    options = (recorded if given is None else {"source": given}) | {name: own for name, own in loading.items() if own}
    try:
        model = load_model(**options, lazy=True)
    except InputError as error:
        raise InputError(f"{error} Name the probe's model with model= (--model).") from error
    if known["layer"] >= model.n_layers:
        raise InputError(f"This was fitted on layer {known['layer']} of {known['model']}, which {model.name} lacks.")
    return model


def _labels(examples: Examples, classes: list[Any]) -> np.ndarray:
    """A file with only some of the classes may have been read as numbers or booleans, so its spelling counts too."""
    codes = {key: code for code, name in enumerate(classes) for key in (name, plain_name(name))}
    pairs = zip(examples.labels, map(plain_name, examples.label_cells), strict=True)
    found = pd.to_numeric(pd.Series([codes.get(a, codes.get(b)) if classes else a for a, b in pairs]), "coerce")
    if found.isna().any():
        remedy = f"It predicts {listing(classes) or 'numbers'}. Change or remove those rows, or score without labels."
        raise RowError("A label that the probe does not know", np.flatnonzero(found.isna()), remedy)
    return found.to_numpy(int if classes else float)


def _columns(outputs: np.ndarray, classes: list[Any]) -> dict[str, Any]:
    if not classes:
        return {"predicted": outputs[:, 0]}
    columns = {"predicted": pd.Series(classes).array.take(outputs.argmax(1)), "confidence": np.exp(outputs.max(1))}
    return columns | {f"p_{name}": np.exp(outputs[:, code]) for code, name in enumerate(classes)}


def _table(outputs: np.ndarray, labels: np.ndarray | None, known: dict[str, Any], groups: np.ndarray) -> pd.DataFrame:
    bootstrap, classes, rare = Bootstrap(groups, 0), known["classes"], len(known["rare"])
    if classes:
        shares = bootstrap.mean(outputs.argmax(1) == np.arange(len(classes))[:, None])
        rows = [
            (str(name), "share", *bootstrap.estimate("share", own)) for name, own in zip(classes, shares, strict=True)
        ]
    else:
        rows = bootstrap.rows(("all",), {"mean": bootstrap.mean(outputs[:, 0])})
    if labels is not None and classes:
        rows += bootstrap.rows(
            ("all",), bootstrap.score(with_rare(outputs, rare, known["n_examples"]), labels, True, rare)
        )
    elif labels is not None:
        rows += bootstrap.rows(("all",), bootstrap.regression(outputs[:, 0], labels))
    return pd.DataFrame(rows, columns=["predicted", *SCORE_COLUMNS])
