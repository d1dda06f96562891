"""Options that commands share. A group of them is a function, and ``Annotated[kind, group]`` asks for its value."""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import platformdirs
from typer import Option

import layerprobe as lp
from layerprobe.errors import InputError
lazy from layerprobe.workers import is_main

Settings = dict[str, Any]
Command = Callable[..., Any]

Out = Annotated[Path, Option(help="The folder for the report, figures and tables.")]
ModelName = Annotated[str, Option(help="A Hugging Face name, or a model or adapter folder.")]
Limit = Annotated[int | None, Option(min=1, help="Use a seeded sample of this many rows.")]
Seed = Annotated[int, Option(min=0, help="Fixes samples, splits and draws.")]
Bins = Annotated[int, Option(min=1, max=1000, help="Confidence bins for ECE.")]
Device = Annotated[str | None, Option(help="Such as cpu, cuda:1 or mps; by default the best present.")]
StoreFolder = Annotated[
    Path | None, Option(envvar="LAYERPROBE_STORE", help="Where work is kept; by default your cache folder.")
]


def flattened(command: Command) -> Command:
    """The command as Typer takes it: with its groups' options for its own. What it returns is printed."""

    def run(**given: Any) -> None:
        with lp.distributed():
            message = _called(command, given)
            if is_main():
                print(message)

    options = _options(command)
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__signature__ = inspect.Signature(list(options.values()))  # type: ignore[attr-defined]
    run.__annotations__ = {name: option.annotation for name, option in options.items()}
    return run


def _group(parameter: inspect.Parameter) -> Command | None:
    return next(filter(inspect.isfunction, getattr(parameter.annotation, "__metadata__", ())), None)


def _options(function: Command) -> dict[str, inspect.Parameter]:
    found: dict[str, inspect.Parameter] = {}
    for name, own in inspect.signature(function).parameters.items():
        found |= _options(group) if (group := _group(own)) else {name: own.replace(kind=own.KEYWORD_ONLY)}
    return found


def _called(function: Command, given: Settings) -> Any:
    groups = {name: _group(own) for name, own in inspect.signature(function).parameters.items()}
    return function(**{name: _called(group, given) if group else given[name] for name, group in groups.items()})


def picked(given: Settings, names: str) -> Settings:
    return {name: given[name] for name in names.split()}


def reported(result: Any, out: Path) -> str:
    return f"{result.summary()}\nReport: {result.save(out)}"


def by_name(files: list[Path]) -> dict[str, Path]:
    is_clear = len({file.stem for file in files}) == len(files)
    return {file.stem if is_clear else str(file): file for file in files}


def numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"Cannot read the numbers {text!r}. Write them with commas between, as in 0.3,1.0.") from None


def store_folder(store: StoreFolder = None) -> Path:
    return store or platformdirs.user_cache_path("layerprobe")


def _store(
    store: StoreFolder = None,
    no_store: Annotated[bool, Option("--no-store", help="Keep nothing on disk but the result.")] = False,
) -> Path | None:
    return None if no_store else store_folder(store)


def _layers(layers: Annotated[str | None, Option(help="Such as 0,4,8-15; by default all.")] = None) -> list[int] | None:
    if layers is None:
        return None
    parts = [re.fullmatch(r"\s*(-?\d{1,4})(?:-(\d{1,4}))?\s*", part) for part in layers.split(",")]
    spans = [range(int(part[1]), int(part[2] or part[1]) + 1) if part else range(0) for part in parts]
    if not all(spans):
        raise InputError(f"Cannot read the layers {layers!r}. Write numbers and rising ranges, such as 0,4,8-15.")
    return [layer for span in spans for layer in span]


def _reading(
    limit: Limit = None,
    seed: Seed = 0,
    sheet: Annotated[str | None, Option(help="The worksheet, if a workbook has several.")] = None,
    encoding: Annotated[str | None, Option(help="The file's encoding, if not UTF-8.")] = None,
) -> Settings:
    return locals()


def _placing(
    dtype: Annotated[str | None, Option(help="float32 (a CPU's default), bfloat16 or float16.")] = None,
    device: Device = None,
    device_map: Annotated[str | None, Option(help="'auto' spreads a large model over several devices.")] = None,
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Run the model's own Python code.")] = False,
) -> Settings:
    return locals()


Placing = Annotated[Settings, _placing]


def _loading(
    model: ModelName,
    placing: Placing,
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None,
) -> Settings:
    return {"source": model, "revision": revision, "lazy": True} | placing


Loading = Annotated[Settings, _loading]
Reading = Annotated[Settings, _reading]
Store = Annotated[Path | None, _store]
Layers = Annotated[list[int] | None, _layers]
