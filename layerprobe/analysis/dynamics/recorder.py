"""The dynamics study from inside a training run."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from layerprobe.analysis.dynamics.checkpoints import checked_step, tokenizer_of
from layerprobe.analysis.dynamics.measuring import Measures
from layerprobe.analysis.dynamics.result import DynamicsResult
from layerprobe.analysis.folder import read_record
from layerprobe.analysis.lens.result import by_condition
from layerprobe.analysis.result import Frames, load_result
from layerprobe.errors import InputError, check_counts
from layerprobe.hooks.model import load_model
from layerprobe.workers import seeded


class Recorder:
    """Measures a model as it trains, and leaves its mode, gradients and random state as they were.

    It takes ``pairs`` and the measures of :func:`dynamics`. With ``out``, each record is saved there at once, and a
    resumed run adds to the records that it finds.
    """

    def __init__(
        self, pairs: Any = None, *, tokenizer: Any = None, out: str | Path | None = None, **measures: Any
    ) -> None:
        self._measures, self.tokenizer, self.out = Measures(pairs, **measures), tokenizer_of(tokenizer), out
        self._records: dict[int, Frames] = {}
        self._settings: dict[str, Any] = {}
        if out is not None:
            DynamicsResult.check_folder(out)
            if read_record(Path(out).expanduser()):
                self._resume(load_result(out))

    def record(self, model: Any, step: int) -> dict[str, float]:
        """Returns the headline numbers, for a log. Records of later steps are dropped, as their run was."""
        step = checked_step(step)
        loaded = load_model(model, tokenizer=self.tokenizer)
        with seeded(0), torch.inference_mode(False):  # some models draw numbers even when they are not training
            found = self._measures.at(loaded, None)
        self._records = {own: frames for own, frames in self._records.items() if own < step} | {step: found}
        self._settings = loaded.settings()
        if self.out is not None:
            self.result().save(self.out)
        rows = by_condition(found["metrics"])
        return dict(zip(rows.metric.mask(rows.condition == "probe", "probe_" + rows.metric), rows.value, strict=True))

    def result(self) -> DynamicsResult:
        """All that has been recorded so far."""
        if not self._records:
            raise InputError("Nothing has been recorded yet. Train first, or call record(model, step).")
        return self._measures.result(self._records, self._settings)

    def _resume(self, earlier: Any) -> None:
        ours = json.loads(json.dumps(self._measures.settings, default=str))
        same = all(earlier.settings.get(name) == ours[name] for name in ours.keys() - {"data"})
        if not same or earlier.run["data_hash"] != self._measures.data_hash:
            raise InputError(
                f"{self.out} holds records of other data or measures, which would be lost. Choose another."
            )
        for kind, frame in {"metrics": earlier.table, **earlier.frames}.items():
            for step, rows in frame.groupby("step") if "step" in frame else ():
                self._records.setdefault(step, {})[kind] = rows.drop(columns="step")


class DynamicsCallback(transformers.TrainerCallback):
    """Gives a Hugging Face Trainer a :class:`Recorder`: at the start, ``every`` so many steps, and at the end."""

    def __init__(self, pairs: Any = None, *, every: int = 500, out: str | Path | None = None, **options: Any) -> None:
        check_counts(2**62, every=every)
        self.recorder, self.every, self.out = Recorder(pairs, out=out, **options), every, out
        self._last: int | None = None

    def result(self) -> DynamicsResult:
        return self.recorder.result()

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._last = None
        self._record(state, **given)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if state.global_step % self.every == 0 or control.should_training_stop:
            self._record(state, **given)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if control.should_training_stop:  # early, perhaps. By on_train_end, the best weights may have been put back
            self._record(state, **given)

    def _record(self, state: Any, model: Any, processing_class: Any = None, **_: Any) -> None:
        self.recorder.tokenizer = self.recorder.tokenizer or processing_class
        self.recorder.out = self.out if state.is_world_process_zero else None
        if state.global_step != self._last:
            self.recorder.record(model, state.global_step)
        self._last = state.global_step
