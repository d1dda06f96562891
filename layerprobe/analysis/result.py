"""What every study returns: a tidy table that can draw, save and reopen itself."""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import safetensors.numpy
import xxhash
from matplotlib.figure import Figure

import layerprobe
from layerprobe import __version__, workers
from layerprobe.analysis import folder as folders
from layerprobe.analysis.fitted import Fitted
from layerprobe.analysis.report import Picture, html
from layerprobe.analysis.spreadsheet import column_types, read_csv, to_csv
from layerprobe.analysis.style import rendered
from layerprobe.errors import InputError, first_line

log = logging.getLogger(__name__)

_LIBRARIES = ("torch", "transformers", "transformer-lens", "scikit-learn", "numpy")
_ARRAYS = "arrays.safetensors"
SCORE_COLUMNS = ["metric", "value", "low", "high"]

Frames = dict[str, pd.DataFrame]


@dataclass(frozen=True, eq=False, repr=False)
class Result(ABC):
    """``table`` has the study's key columns, then ``metric, value, low, high``. ``run`` is run.json."""

    table: pd.DataFrame
    run: dict[str, Any]
    frames: dict[str, pd.DataFrame] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    fitted: Any = field(default=None, kw_only=True)  # a probe or lens, which the folder holds for later use

    FRAMES: ClassVar[tuple[str, ...]]
    FIGURES: ClassVar[tuple[str, ...]]
    FITTED: ClassVar[type[Fitted] | None] = None

    @abstractmethod
    def summary(self) -> str:
        """The finding, in a few sentences."""

    @abstractmethod
    def plot(self, *, figure: Figure | None = None) -> Figure:
        """The main figure."""

    @abstractmethod
    def pictures(self) -> Iterator[tuple[str, Figure, str]]:
        """The name, figure and caption of each picture in the report, the main one first."""

    @abstractmethod
    def listings(self) -> dict[str, pd.DataFrame]:
        """The tables in the report, by heading."""

    @property
    def predictions(self) -> pd.DataFrame:
        """One row for each scored example and condition."""
        return self.frame("predictions")

    @property
    def settings(self) -> dict[str, Any]:
        return self.run["settings"]

    @property
    def notes(self) -> list[str]:
        """What a reader should know before trusting the numbers."""
        return self.run["notes"]

    def frame(self, name: str) -> pd.DataFrame:
        if name not in self.frames and f"{name}.csv" not in self.run.get("files", ()):
            raise InputError(f"This study has no table of {name}. Its settings did not ask for one.")
        if name not in self.frames:
            raise InputError(f"This result was opened without its {name}.csv. Open the study's whole folder.")
        return self.frames[name]

    @classmethod
    def check_folder(cls, folder: str | Path) -> None:
        """Raise now what :meth:`save` would raise after the work."""
        folder, names = Path(folder).expanduser(), [folders.RECORD, "report.html", _ARRAYS]
        names += [f"{name}.csv" for name in ("metrics", *cls.FRAMES)] + [
            *(cls.FITTED.file_names() if cls.FITTED else ())
        ]
        names += [f"{name}.{kind}" for name in cls.FIGURES for kind in ("png", "pdf")]
        cls._check_same_study(folder)
        folders.check_folder(folder, names)

    @classmethod
    def _check_same_study(cls, folder: Path) -> None:
        """Scoring into a probe's own folder, for one, would delete the probe."""
        study = (folders.read_record(folder) or {}).get("study")
        if study and not cls._replaces(result_class(study)):
            raise InputError(
                f"{folder} holds the result of {study!r}, which this would replace. Choose another folder."
            )

    @classmethod
    def _replaces(cls, other: type | None) -> bool:
        return other is cls

    def save(self, folder: str | Path) -> Path:
        """Write the output folder, replacing an earlier result of this study and nothing else. Returns the report."""
        folder = Path(folder).expanduser()
        if workers.is_main():
            self._check_same_study(folder)
            folders.write_folder(folder, self._files())
        return folder / "report.html"

    def _files(self) -> dict[str, bytes]:
        frames = {"metrics": self.table, **self.frames}
        files = {f"{name}.csv": to_csv(frame) for name, frame in frames.items()} | (
            self.fitted.files() if self.fitted else {}
        )
        if self.arrays:
            files[_ARRAYS] = safetensors.numpy.save({k: np.ascontiguousarray(v) for k, v in self.arrays.items()})
        pictures = []
        for name, figure, caption in self.pictures():
            files[f"{name}.png"], files[f"{name}.pdf"] = rendered(figure, "png"), rendered(figure, "pdf")
            pictures.append(Picture(files[f"{name}.png"], caption))
        files["report.html"] = self._report(pictures).encode()
        columns = {name: column_types(frame) for name, frame in frames.items()}
        record = self.run | {"columns": columns, "files": [*files, folders.RECORD]}
        return files | {folders.RECORD: json.dumps(record, indent=2, default=_plain).encode() + b"\n"}

    def _report(self, pictures: list[Picture]) -> str:
        return html(self.run, self.summary(), pictures, self.listings())

    def __repr__(self) -> str:
        return "\n".join([self.summary(), *self.notes])

    def _repr_html_(self) -> str:
        _, figure, caption = next(self.pictures())
        return html(self.run, self.summary(), [Picture(rendered(figure, "png", dpi=110), caption)])


def run_record(study: str, settings: dict[str, Any], data_hash: str, notes: list[str]) -> dict[str, Any]:
    return {
        "format": folders.FORMAT,
        "version": folders.VERSION,
        "study": study,
        "data_hash": data_hash,
        "settings": json.loads(json.dumps(settings, default=_plain)),
        "notes": notes,
        "libraries": {"layerprobe": __version__} | {name: version(name) for name in _LIBRARIES},
    }


def result_class(study: str) -> Any:
    return getattr(layerprobe, f"{str(study).title()}Result", None)


def stacked(parts: dict[Any, Frames], keys: Sequence[str]) -> Frames:
    """Each kind of frame from all the parts, with the parts' keys as its first columns."""
    kinds = dict.fromkeys(kind for frames in parts.values() for kind in frames)
    joined = (pd.concat({key: own[kind] for key, own in parts.items() if kind in own}, names=keys) for kind in kinds)
    return {kind: own.reset_index(list(keys)).reset_index(drop=True) for kind, own in zip(kinds, joined, strict=True)}


def warned(notes: list[str]) -> list[str]:
    for note in notes if workers.is_main() else ():
        log.warning(note)
    return notes


def digest(data: Any) -> str:
    return xxhash.xxh3_128_hexdigest(data if isinstance(data, bytes) else repr(data).encode())


def load_result(folder: str | Path) -> Any:
    """Reopen an output folder. The main figure needs only metrics.csv and run.json."""
    folder = Path(folder).expanduser()
    run = folders.read_record(folder)
    if run is None:
        raise InputError(f"{folder} has no {folders.RECORD} from layerprobe. Give a folder that a study wrote.")
    try:
        if run["study"] == "estimator":
            raise InputError(f"{folder} holds an estimator. Open it with load_estimator.")
        if run["version"] > folders.VERSION or (kind := result_class(run["study"])) is None:
            raise InputError(f"{folder} was written by a newer layerprobe. Upgrade to open it.")
        present = ["metrics", *(name for name in kind.FRAMES if (folder / f"{name}.csv").exists())]
        frames = {name: read_csv(folder / f"{name}.csv", run["columns"][name]) for name in present}
        arrays = (
            safetensors.numpy.load((folder / _ARRAYS).read_bytes())
            if _ARRAYS in run["files"] and (folder / _ARRAYS).exists()
            else {}
        )
        fitted = kind.FITTED.load(folder) if kind.FITTED and (folder / kind.FITTED.file_names()[0]).exists() else None
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot open {folder} ({first_line(error)}). Run the study again.") from error
    return kind(frames.pop("metrics"), run, frames, arrays, fitted=fitted)


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else str(value)
