"""The commands that follow surprisal through training and through the layers."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import layerprobe as lp
from layerprobe.cli.options import (
    Bins,
    Device,
    Layers,
    Loading,
    Out,
    Placing,
    Reading,
    Seed,
    Settings,
    Store,
    picked,
    reported,
)
from layerprobe.cli.probing import Capturing, Labelled
from layerprobe.cli.questions import Columns
from layerprobe.errors import InputError
from layerprobe.texts import as_string

FitOn = Annotated[Path | None, Option(help="A file of texts to fit a tuned lens on.")]
LensSteps = Annotated[int, Option(min=1, help="Training steps of the tuned lens.")]


def _pair_columns(
    reading: Reading,
    match: Annotated[str | None, Option(help="The column of matching contexts, or of good sentences.")] = None,
    mismatch: Annotated[str | None, Option(help="The column of mismatching contexts, or of bad sentences.")] = None,
    target: Annotated[str | None, Option(help="The column of what follows both contexts.")] = None,
    pair_group: Annotated[str | None, Option(help="A column whose equal pairs are resampled together.")] = None,
) -> Settings:
    return reading | picked(locals(), "match mismatch target") | {"group": pair_group}


def _corpus(
    reading: Reading,
    fit_on: FitOn = None,
    fit_text: Annotated[str | None, Option(help="Its text column, if it is not obvious.")] = None,
) -> list[str] | None:
    try:
        examples = fit_on and lp.read_examples(fit_on, text=fit_text, labelled=False, encoding=reading["encoding"])
    except InputError as error:
        raise InputError(str(error).replace("(--text)", "(--fit-text)")) from error
    return list(dict.fromkeys(map(as_string, examples.texts))) if examples else None


PairColumns = Annotated[Settings, _pair_columns]
Corpus = Annotated[list[str] | None, _corpus]


def dynamics(
    files: Annotated[list[Path] | None, Argument(help="Files of pairs, such as BLiMP's.")] = None,
    *,
    checkpoint: Annotated[
        list[str], Option(help="A folder, a Trainer's output, NAME@REVISION, or STEP= before one. May be repeated.")
    ],
    out: Out,
    revisions: Annotated[str | None, Option(help="Such as step0,step1000: each checkpoint at each of these.")] = None,
    tokenizer: Annotated[str | None, Option(help="A model whose tokenizer to use, if checkpoints have none.")] = None,
    lens: Annotated[bool, Option("--lens", help="Also read each layer through the logit lens.")] = False,
    corpus: Corpus,
    lens_steps: LensSteps = 200,
    sweep: Annotated[Path | None, Option(help="A file of labelled texts to sweep at each checkpoint.")] = None,
    seed: Seed = 0,
    pair_columns: PairColumns,
    columns: Labelled,
    capturing: Capturing,
    store: Store,
    placing: Placing,
) -> str:
    """Follow match and mismatch surprisal, lenses and probes over a model's checkpoints."""
    study = picked(locals(), "tokenizer lens corpus lens_steps seed store") | {"layers": capturing.pop("layers")}
    if not sweep and (idle := [name for name in ("text", "label", "group", "split", "test", "span") if columns[name]]):
        raise InputError(f"--{idle[0]} is for the file of --sweep. Add that, or leave it out; pairs take --pair-group.")
    if sweep:
        study |= {"examples": lp.read_examples(sweep, **columns), "capturing": capturing}
    names = (
        [f"{name}@{own.strip()}" for name in checkpoint for own in revisions.split(",")] if revisions else checkpoint
    )
    given = [(int(m[1]), m[2]) if (m := re.fullmatch(r"(\d+)=(.+)", name)) else name for name in names]
    pairs = lp.read_pairs(files, **pair_columns) if files else None
    lp.DynamicsResult.check_folder(out)
    return reported(lp.dynamics(given, pairs, **study, **placing), out)


def lens(
    files: Annotated[list[Path], Argument(help="Files of pairs, or with --format mc one of questions.")],
    out: Out,
    *,
    format: Annotated[str, Option(help="pairs or mc.")] = "pairs",
    corpus: Corpus,
    lens_steps: LensSteps = 200,
    tuned: Annotated[Path | None, Option(help="A folder that holds a fitted lens, such as an earlier --out.")] = None,
    score: Annotated[str, Option(help="Multiple choice by option text or by letter.")] = "text",
    layers: Layers,
    bins: Bins = 10,
    seed: Seed = 0,
    pair_columns: PairColumns,
    columns: Columns,
    store: Store,
    loading: Loading,
) -> str:
    """Read surprisal, or multiple-choice accuracy and ECE, from each layer. No labels are fitted."""
    study = picked(locals(), "corpus lens_steps tuned score layers bins seed store")
    if format != "pairs" and (format != "mc" or len(files) > 1):
        raise InputError(
            f"Cannot read {len(files)} file(s) as {format!r}. Give files of pairs, or one with --format mc."
        )
    data = lp.read_pairs(files, **pair_columns) if format == "pairs" else lp.read_questions(files[0], **columns)
    lp.LensResult.check_folder(out)
    return reported(lp.lens(lp.load_model(**loading), data, **study), out)


def grounding(
    file: Annotated[Path | None, Argument(help="Scenes and utterances; by default a generated corpus.")] = None,
    *,
    out: Out,
    scene: Annotated[str | None, Option(help="The scene column, if it is not obvious.")] = None,
    utterance: Annotated[str | None, Option(help="The utterance column, if it is not obvious.")] = None,
    nouns: Annotated[str | None, Option(help="The words to test, with commas between.")] = None,
    link: Annotated[float | None, Option(help="How often generated speech names its scene's noun: 0.8.")] = None,
    seeds: Annotated[int, Option(min=1, help="How many models are trained.")] = 3,
    steps: Annotated[int, Option(min=1, help="Training steps, of 64 episodes each.")] = 1500,
    depth: Annotated[int, Option(min=1, help="The model's layers.")] = 4,
    width: Annotated[int, Option(min=16, help="The model's width, a multiple of 16.")] = 64,
    lens_steps: LensSteps = 200,
    seed: Seed = 0,
    device: Device = None,
    reading: Reading,
) -> str:
    """Train small transformers on scene and speech tokens, and see when they link the two."""
    study = picked(locals(), "seeds steps depth width lens_steps seed device")
    if file and link is not None:
        raise InputError("--link shapes the generated corpus. Leave out either it or the file.")
    if file:
        episodes = lp.read_episodes(file, scene=scene, utterance=utterance, **reading)
    else:
        episodes = lp.planted_episodes(0.8 if link is None else link, reading["limit"] or 50_000, seed)
    lp.GroundingResult.check_folder(out)
    return reported(lp.grounding(episodes, nouns=nouns.split(",") if nouns else None, **study), out)


COMMANDS = (dynamics, lens, grounding)
