"""The dynamics study: the same measures at each of a run's checkpoints."""

import gc
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from layerprobe import workers
from layerprobe.analysis.dynamics.checkpoints import find_stages, tokenizer_of
from layerprobe.analysis.dynamics.measuring import Measures
from layerprobe.analysis.dynamics.result import DynamicsResult
from layerprobe.hooks.checkpoint import Checkpoint
from layerprobe.hooks.model import load_model
from layerprobe.texts import Text

log = logging.getLogger(__name__)


def dynamics(
    checkpoints: Any,
    pairs: Any = None,
    *,
    examples: Any = None,
    capturing: dict[str, Any] | None = None,
    lens: bool = False,
    corpus: Iterable[Text] | None = None,
    lens_steps: int = 200,
    layers: int | Iterable[int] | None = None,
    tokenizer: Any = None,
    store: str | Path | None = None,
    seed: int = 0,
    **loading: Any,
) -> DynamicsResult:
    """Follow surprisal, and what each layer holds, over training. See docs/training.md.

    Args:
        checkpoints: One or a list of: a folder, a Trainer's output folder, or a hub name such as
            ``"EleutherAI/pythia-70m@step1000"``. A dict gives the steps yourself, and also takes loaded models.
        pairs: As :func:`read_pairs` takes or gives them.
        examples: Labelled texts, to sweep at each checkpoint.
        capturing: Arguments of :func:`capture` for that sweep, such as ``{"position": "mean"}``.
        lens: Also read the pairs from each layer, through the logit lens.
        corpus: Texts on which to fit a tuned lens too, anew at each checkpoint, for ``lens_steps`` steps.
        layers: For the lenses and the sweep; by default all.
        tokenizer: A tokenizer, or a model that has one, for checkpoints that were saved without.
        store: A folder that keeps each finished checkpoint's scores, so that an interrupted study resumes.
        loading: Arguments of :func:`load_model`, such as ``dtype`` and ``device``.
    """
    measures = Measures(pairs, examples, capturing, lens, corpus, lens_steps, layers, seed)
    stages, trusted = find_stages(checkpoints), loading.get("trust_remote_code", False)
    for stage in stages:  # a mistyped name is found now, not after hours
        if isinstance(stage.source, str | Path):
            Checkpoint(str(stage.source), stage.revision, trusted)
    tokenizer = tokenizer_of(tokenizer, trusted)
    records = {}
    used: list[dict[str, Any]] = []
    for stage in stages:
        if workers.is_main() and len(stages) > 1:
            log.info("Step %d, checkpoint %d of %d.", stage.step, len(used) + 1, len(stages))
        model = load_model(stage.source, **{"revision": stage.revision, "tokenizer": tokenizer} | loading, lazy=True)
        records[stage.step] = measures.at(model, store)
        used.append({"step": stage.step} | model.settings())
        del model
        if len(used) < len(stages):
            gc.collect()  # hooks leave cycles, and the next model needs the room
    return measures.result(records, {"model": used[-1]["model"], "checkpoints": used})
