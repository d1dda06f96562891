"""One data set: fit the probe, freeze it, and read it under each intervention."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score

from layerprobe import workers
from layerprobe.analysis.pathways import detectors
from layerprobe.analysis.pathways.detectors import Features, Flags, LogOdds
from layerprobe.analysis.pathways.samples import EXACT, PATCHES, Sample, patched
from layerprobe.errors import renumbered
from layerprobe.hooks.capture import Capture
from layerprobe.hooks.editing import Editing
from layerprobe.hooks.edits import Knockout
from layerprobe.hooks.model import Model
from layerprobe.hooks.placing import Placed
from layerprobe.hooks.positions import Tokens
from layerprobe.hooks.tokens import Ids
from layerprobe.probes.splits import Codes


class _Run(NamedTuple):
    place: int  # among its split's samples
    row: int
    ids: Ids
    changed: int = 0  # how many tokens were replaced, dropped or hidden
    hidden: Ids = np.arange(0)


@dataclass(frozen=True)
class Trace:
    """``moves`` has ``sample, patch, layer, tokens, before, after``: test samples' log-odds of being wrong."""

    layer: int
    moves: pd.DataFrame
    detectors: dict[str, LogOdds]
    notes: list[str]


@dataclass(frozen=True)
class Tracer:
    model: Model
    site: str
    layers: tuple[int, ...]
    zero_pattern: bool
    draws: int
    store: str | Path | None
    seed: int

    def trace(self, train: list[Sample], test: list[Sample], wrong: Flags, folds: Codes) -> Trace:
        """``wrong`` is for the training samples and then the test samples."""
        labels, device = wrong[: len(train)], self.model.chosen_device
        trained, tested = (self._states("Clean pass", _plain(own), self.layers) for own in (train, test))
        room = workers.layers_at_once(4 * len(train) * self.model.config.hidden_size, device)
        fits = workers.share(
            lambda layer: detectors.fit(trained(layer).to(device), labels, folds), self.layers, "Fitting", "layer", room
        )
        best = self.layers[int(np.argmax([roc_auc_score(labels, own.out_of_fold) for own in fits]))]

        def odds(states: Callable[[int], Features], layer: int = best) -> LogOdds:
            return fits[self.layers.index(layer)].probe.decision_function(states(layer).numpy())

        moves = []
        for patch, runs in self._interventions(test, wrong[len(train) :]):
            # A state depends on no later layer, so one pass gives the knockout up to each.
            layers = self.layers if patch == "knockout" else (best,)
            states, places = self._states(patch, runs, layers), [own.place for own in runs]
            columns = {"sample": places, "patch": patch, "tokens": [own.changed for own in runs]}
            for layer in layers:
                both = {"layer": layer, "before": odds(tested, layer)[places], "after": odds(states, layer)}
                moves.append(pd.DataFrame(columns | both))
        table = pd.concat(moves, ignore_index=True)

        anchored = (odds(trained) > 0) != (odds(self._states("knockout", _knocked_out(train), (best,))) > 0)
        found = detectors.mixtures(trained(best).to(device), labels, anchored, tested(best), odds(tested), self.seed)
        notes = ["Some probes did not converge."] * (not all(own.converged for own in fits))
        if not (detectors.can_fit(labels[anchored]) and detectors.can_fit(labels[~anchored])):
            notes.append("A group has too few right or wrong training answers, so the plain probe is its expert.")
        return Trace(best, table, {"probe": odds(tested)} | found, notes)

    def _interventions(self, test: list[Sample], wrong: Flags) -> list[tuple[str, list[_Run]]]:
        found: dict[str, list[_Run]] = defaultdict(list, knockout=_knocked_out(test))
        for place, sample in enumerate(test):
            run, chance = partial(_Run, place, sample.row), np.random.default_rng([self.seed, *sample.ids])
            for hidden in filter(
                len, (sample.random_places(len(sample.places(*EXACT)), chance) for _ in range(self.draws))
            ):
                found["random_knockout"].append(run(sample.ids, len(hidden), hidden))
            alone = sample.answer_only(self.model.tokenizer.bos_token_id)
            found["answer_only"].append(run(alone, len(sample.ids) - len(alone)))
            for patch in () if wrong[place] else PATCHES:
                found[patch] += starmap(run, patched(sample, test, patch, self.draws, self.seed))
        return [(patch, runs) for patch, runs in found.items() if runs]

    def _states(self, description: str, runs: list[_Run], layers: tuple[int, ...]) -> Callable[[int], Features]:
        """At the last token, by layer."""
        edits, tokens = [], Tokens([own.ids for own in runs], [(len(own.ids) - 1, len(own.ids)) for own in runs], [])
        if len(runs[0].hidden):
            sources = [np.isin(np.arange(len(own.ids) + 1), own.hidden) for own in runs]
            knockout = Knockout([], zero_pattern=self.zero_pattern)
            edits.append(Placed.knockout(knockout, tuple(range(layers[-1] + 1)), sources))
        job = Capture(self.model, tokens, {self.site: layers}, Editing(self.model, edits))
        with renumbered([own.row for own in runs]):
            read = job.reader(self.store, description)
        return lambda layer: torch.from_numpy(read(f"{self.site}.{layer}")).flatten(1)


def _plain(samples: list[Sample]) -> list[_Run]:
    return [_Run(place, own.row, own.ids) for place, own in enumerate(samples)]


def _knocked_out(samples: list[Sample]) -> list[_Run]:
    exact = (own.places(*EXACT) for own in samples)
    return [run._replace(changed=len(own), hidden=own) for run, own in zip(_plain(samples), exact, strict=True)]
