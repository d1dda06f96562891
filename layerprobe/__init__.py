"""Layer-wise probing of language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from layerprobe.analysis.confidence.estimator import Estimator as Estimator
    from layerprobe.analysis.confidence.estimator import load_estimator as load_estimator
    from layerprobe.analysis.confidence.figures import plot_methods as plot_methods
    from layerprobe.analysis.confidence.figures import plot_sizes as plot_sizes
    from layerprobe.analysis.confidence.methods import LayerProbe as LayerProbe
    from layerprobe.analysis.confidence.methods import Method as Method
    from layerprobe.analysis.confidence.methods import Probe as Probe
    from layerprobe.analysis.confidence.methods import Sampling as Sampling
    from layerprobe.analysis.confidence.result import ConfidenceResult as ConfidenceResult
    from layerprobe.analysis.confidence.study import confidence as confidence
    from layerprobe.analysis.confidence.tuning import Lora as Lora
    from layerprobe.analysis.confidence.tuning import LoraPrompt as LoraPrompt
    from layerprobe.analysis.metrics import ece as ece
    from layerprobe.analysis.pathways.figures import plot_flips as plot_flips
    from layerprobe.analysis.pathways.result import PathwaysResult as PathwaysResult
    from layerprobe.analysis.pathways.study import pathways as pathways
    from layerprobe.analysis.result import load_result as load_result
    from layerprobe.analysis.routing import routing as routing
    from layerprobe.analysis.routing_result import RoutingResult as RoutingResult
    from layerprobe.analysis.sweep import sweep as sweep
    from layerprobe.analysis.sweep_figures import plot_models as plot_models
    from layerprobe.analysis.sweep_result import SweepResult as SweepResult
    from layerprobe.data.examples import read_examples as read_examples
    from layerprobe.data.marking import mark_questions as mark_questions
    from layerprobe.data.questions import read_questions as read_questions
    from layerprobe.data.quiz import read_quiz as read_quiz
    from layerprobe.data.samples import cities as cities
    from layerprobe.data.samples import city_facts as city_facts
    from layerprobe.data.samples import city_questions as city_questions
    from layerprobe.errors import InputError as InputError
    from layerprobe.hooks.activations import Activations as Activations
    from layerprobe.hooks.capture import capture as capture
    from layerprobe.hooks.edits import Ablate as Ablate
    from layerprobe.hooks.edits import AddDirection as AddDirection
    from layerprobe.hooks.edits import Knockout as Knockout
    from layerprobe.hooks.edits import Patch as Patch
    from layerprobe.hooks.edits import ProjectOut as ProjectOut
    from layerprobe.hooks.generation import generate as generate
    from layerprobe.hooks.model import load_model as load_model
    from layerprobe.hooks.scoring import score_by_layer as score_by_layer
    from layerprobe.hooks.scoring import score_options as score_options
    from layerprobe.probes.estimators import LogisticProbe as LogisticProbe
    from layerprobe.probes.estimators import MassMeanProbe as MassMeanProbe
    from layerprobe.probes.sample_k import SampleK as SampleK
    from layerprobe.workers import distributed as distributed

# Imported on first use: torch and transformers take seconds, and `layerprobe --help` needs neither.
_HOMES = {
    "Ablate": "hooks.edits",
    "Activations": "hooks.activations",
    "AddDirection": "hooks.edits",
    "ConfidenceResult": "analysis.confidence.result",
    "Estimator": "analysis.confidence.estimator",
    "InputError": "errors",
    "Knockout": "hooks.edits",
    "LayerProbe": "analysis.confidence.methods",
    "LogisticProbe": "probes.estimators",
    "Lora": "analysis.confidence.tuning",
    "LoraPrompt": "analysis.confidence.tuning",
    "MassMeanProbe": "probes.estimators",
    "Method": "analysis.confidence.methods",
    "Patch": "hooks.edits",
    "PathwaysResult": "analysis.pathways.result",
    "Probe": "analysis.confidence.methods",
    "ProjectOut": "hooks.edits",
    "RoutingResult": "analysis.routing_result",
    "SampleK": "probes.sample_k",
    "Sampling": "analysis.confidence.methods",
    "SweepResult": "analysis.sweep_result",
    "capture": "hooks.capture",
    "cities": "data.samples",
    "city_facts": "data.samples",
    "city_questions": "data.samples",
    "confidence": "analysis.confidence.study",
    "distributed": "workers",
    "ece": "analysis.metrics",
    "generate": "hooks.generation",
    "load_estimator": "analysis.confidence.estimator",
    "load_model": "hooks.model",
    "load_result": "analysis.result",
    "mark_questions": "data.marking",
    "pathways": "analysis.pathways.study",
    "plot_flips": "analysis.pathways.figures",
    "plot_methods": "analysis.confidence.figures",
    "plot_models": "analysis.sweep_figures",
    "plot_sizes": "analysis.confidence.figures",
    "read_examples": "data.examples",
    "read_questions": "data.questions",
    "read_quiz": "data.quiz",
    "routing": "analysis.routing",
    "score_by_layer": "hooks.scoring",
    "score_options": "hooks.scoring",
    "sweep": "analysis.sweep",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'layerprobe' has no attribute {name!r}")
    return getattr(import_module(f"layerprobe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
