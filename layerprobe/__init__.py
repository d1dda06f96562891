"""Layer-wise probing of language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from layerprobe.analysis.metrics import ece as ece
    from layerprobe.analysis.result import load_result as load_result
    from layerprobe.analysis.routing import routing as routing
    from layerprobe.analysis.routing_result import RoutingResult as RoutingResult
    from layerprobe.analysis.sweep import sweep as sweep
    from layerprobe.analysis.sweep_figures import plot_models as plot_models
    from layerprobe.analysis.sweep_result import SweepResult as SweepResult
    from layerprobe.data.examples import read_examples as read_examples
    from layerprobe.data.questions import read_questions as read_questions
    from layerprobe.data.samples import cities as cities
    from layerprobe.data.samples import city_questions as city_questions
    from layerprobe.errors import InputError as InputError
    from layerprobe.hooks.activations import Activations as Activations
    from layerprobe.hooks.capture import capture as capture
    from layerprobe.hooks.model import load_model as load_model
    from layerprobe.probes.estimators import LogisticProbe as LogisticProbe
    from layerprobe.probes.estimators import MassMeanProbe as MassMeanProbe
    from layerprobe.probes.sample_k import SampleK as SampleK
    from layerprobe.workers import distributed as distributed

# Imported on first use: torch and transformers take seconds, and `layerprobe --help` needs neither.
_HOMES = {
    "Activations": "hooks.activations",
    "InputError": "errors",
    "LogisticProbe": "probes.estimators",
    "MassMeanProbe": "probes.estimators",
    "RoutingResult": "analysis.routing_result",
    "SampleK": "probes.sample_k",
    "SweepResult": "analysis.sweep_result",
    "capture": "hooks.capture",
    "cities": "data.samples",
    "city_questions": "data.samples",
    "distributed": "workers",
    "ece": "analysis.metrics",
    "load_model": "hooks.model",
    "load_result": "analysis.result",
    "plot_models": "analysis.sweep_figures",
    "read_examples": "data.examples",
    "read_questions": "data.questions",
    "routing": "analysis.routing",
    "sweep": "analysis.sweep",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'layerprobe' has no attribute {name!r}")
    return getattr(import_module(f"layerprobe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
