"""The grounding experiment of Wu et al. (2025), at a size that trains in minutes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from layerprobe import workers
from layerprobe.analysis.grounding.result import GroundingResult
from layerprobe.analysis.lens.result import LOGIT, TUNED
from layerprobe.analysis.lens.tasks import BOTH, surprisal_rows
from layerprobe.analysis.lens.tuned import fit_lens
from layerprobe.analysis.metrics import Bootstrap
from layerprobe.analysis.resampling import RESAMPLES
from layerprobe.analysis.result import SCORE_COLUMNS, digest, run_record
from layerprobe.data.episodes import Trials, read_episodes, seen, spoken, together
from layerprobe.data.pairs import CONDITIONS
from layerprobe.data.samples.planted import planted_episodes
from layerprobe.errors import InputError, check_counts
from layerprobe.hooks.editing import Hooks
from layerprobe.hooks.lenses import Lenses, Translators
from layerprobe.hooks.options import Choice, OptionScorer
from layerprobe.hooks.scratch import D_HEAD, next_token_loss, small_gpt2, word_tokenizer
from layerprobe.hooks.tokens import Ids
from layerprobe.probes.training import batches, descend, ramp
from layerprobe.workers import seeded

MAX_VOCABULARY = 50_000  # rarer words become [UNK]
_BATCH, _RATE = 64, 1e-3

Surprisals = Float[np.ndarray, "layer condition noun"]


def grounding(
    episodes: Any = None,
    *,
    nouns: Sequence[str] | None = None,
    seeds: int = 3,
    steps: int = 1500,
    depth: int = 4,
    width: int = 64,
    lens_steps: int = 200,
    device: str | None = None,
    seed: int = 0,
) -> GroundingResult:
    """Train small transformers from scratch, and see when a scene's noun starts to predict the spoken one.

    See docs/training.md.

    Args:
        episodes: As :func:`read_episodes` takes or gives them; by default :func:`planted_episodes`.
        nouns: The words to test in your episodes; by default the 100 most often both seen and spoken.
        seeds: How many models are trained.
        steps: Of 64 episodes each.
        depth: The model's layers.
        width: Its width, a multiple of 16.
        lens_steps: For the tuned lens, which is fitted at three points of each run.
        device: By default the best one present.
    """
    check_counts(10**6, steps=steps, lens_steps=lens_steps, seed=seed)
    check_counts(100, seeds=seeds, depth=depth)
    if width not in range(D_HEAD, 4097, D_HEAD):
        raise InputError(f"Got width={width}. Give a multiple of {D_HEAD}, up to 4,096.")
    target = workers.checked_device(device)
    episodes = planted_episodes(seed=seed) if episodes is None else read_episodes(episodes)
    training, trials = episodes.split([nouns] if isinstance(nouns, str) else nouns, seed)
    run = _Run(list(map(str, training)), trials, steps, depth, width, lens_steps, target)
    side_by_side = workers.layers_at_once(4 * 12 * depth * width**2, target, trains=True)
    found = workers.share(run.measured, range(seed, seed + seeds), "Training", "model", side_by_side)

    counts = together(training)
    frames = _frames(found, trials.nouns, np.array([counts[noun] for noun in trials.nouns]), seed)
    settings = episodes.settings | {"nouns": len(trials.nouns), "vocabulary": len(run.tokenizer), "seeds": seeds}
    settings |= {"steps": steps, "depth": depth, "width": width, "lens_steps": lens_steps, "seed": seed}
    return GroundingResult(frames.pop("metrics"), run_record("grounding", settings, digest(run.texts), []), frames)


@dataclass
class _Run:
    texts: list[str]
    trials: Trials
    steps: int
    depth: int
    width: int
    lens_steps: int
    device: torch.device

    def __post_init__(self) -> None:
        counts = Counter(word for text in self.texts for word in text.split())
        tested = [word for own in self.trials.nouns for word in (spoken(own), seen(own))]
        self.tokenizer = word_tokenizer(list(dict.fromkeys([*dict(counts.most_common(MAX_VOCABULARY)), *tested])))
        self.sequences, prompts = self._encoded(self.texts), self._encoded(list(map(str, self.trials.prompts)))
        self.length = max(16, *map(len, self.sequences), *map(len, prompts)) + 1
        targets = self._encoded(list(map(spoken, self.trials.nouns)))
        asked = map(np.flatnonzero, self.trials.asks)
        self.choices = [Choice(ids, [targets[noun] for noun in own]) for ids, own in zip(prompts, asked, strict=True)]

    def measured(self, seed: int) -> dict[tuple[int, str], Surprisals]:
        """By step and lens. Early steps are measured more often, since that is where the link is learnt."""
        watched = np.round(self.steps * np.r_[0:0.2:13j, 0.2:1:13j]).astype(int)
        with seeded(seed), workers.alone():
            model = small_gpt2(self.tokenizer, self.depth, self.width, self.length, self.device)
            lenses, scorer, found = Lenses(model), OptionScorer(model, self.choices, Hooks(model)), {}
            for step in self._training(model, seed):
                if step in watched:
                    found[step, LOGIT] = self._surprisals(lenses, scorer, {})
                if step in watched[[12, 18, -1]] and self.depth > 1:
                    tuned = fit_lens(model, self.texts, steps=self.lens_steps, seed=seed)
                    found[step, TUNED] = self._surprisals(lenses, scorer, tuned.translators(model))
        return found

    def _training(self, model: Any, seed: int) -> Iterator[int]:
        yield 0
        plan = [
            [self.sequences[row] for row in rows] for rows in batches(len(self.sequences), _BATCH, self.steps, seed)
        ]
        weights, rates = list(model.module.parameters()), _RATE * ramp(self.steps)
        for step, _ in enumerate(descend(weights, plan, lambda own: [next_token_loss(model, own)], rates, clip=1), 1):
            yield step

    def _surprisals(self, lenses: Lenses, scorer: OptionScorer, translators: Translators) -> Surprisals:
        asks = self.trials.asks
        scores = lenses.scores(scorer, asks[0].sum(), range(self.depth), translators)[..., :-1]
        prompts, nouns = np.nonzero(asks)
        cells = nouns + asks.shape[1] * (self.trials.grounds[prompts] != nouns)
        means = [np.bincount(cells, -scores[:, layer].ravel()) / np.bincount(cells) for layer in range(self.depth)]
        return np.reshape(means, (self.depth, 2, -1))

    def _encoded(self, texts: list[str]) -> list[Ids]:
        ids = self.tokenizer.get_vocab()
        return [np.array([ids.get(word, 0) for word in text.split()], dtype=np.int32) for text in texts]


def _frames(
    found: list[dict[tuple[int, str], Surprisals]], nouns: list[str], counts: np.ndarray, seed: int
) -> dict[str, pd.DataFrame]:
    """Intervals resample both the nouns and the seeds."""
    bootstrap, even = Bootstrap(np.arange(len(nouns)), seed), np.full(len(found), 1 / len(found))
    shares = np.vstack([even, np.random.default_rng([seed, 1]).multinomial(len(found), even, RESAMPLES) / len(found)]).T
    metrics, layers, predictions = [], [], []
    for step, variant in found[0]:
        values = np.stack([own[step, variant] for own in found])
        samples = np.einsum("slcr,sr->lcr", bootstrap.mean(values), shares)
        layers += [(step, variant, n, *row) for n, own in enumerate(samples) for row in surprisal_rows(own, bootstrap)]
        if variant == LOGIT:  # its last layer is the model's own output
            gains = np.diff(values[:, -1], axis=1)[:, 0].T @ shares
            correlation, slope = bootstrap.line(np.log1p(counts)[:, None], gains)
            control = bootstrap.rows((BOTH,), {"cooccurrence_r2": correlation**2, "slope": slope})
            metrics += [(step, *row) for row in surprisal_rows(samples[-1], bootstrap) + control]
            index = pd.MultiIndex.from_product([[step], range(seed, seed + len(found)), CONDITIONS, nouns])
            predictions.append(pd.Series(values[:, -1].ravel(), index))
    return {
        "metrics": pd.DataFrame(metrics, columns=["step", "condition", *SCORE_COLUMNS]),
        "layers": pd.DataFrame(layers, columns=["step", "variant", "layer", "condition", *SCORE_COLUMNS]),
        "predictions": pd.concat(predictions)
        .rename_axis(["step", "seed", "condition", "noun"])
        .reset_index(name="surprisal"),
        "nouns": pd.DataFrame({"noun": nouns, "cooccurrences": counts}),
    }
