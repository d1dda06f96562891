"""Layer-wise probing of language models."""

# Lazy, because torch and transformers take seconds, and `layerprobe --help` needs neither.
lazy from layerprobe.analysis.confidence.estimator import Estimator as Estimator
lazy from layerprobe.analysis.confidence.estimator import load_estimator as load_estimator
lazy from layerprobe.analysis.confidence.figures import plot_methods as plot_methods
lazy from layerprobe.analysis.confidence.figures import plot_sizes as plot_sizes
lazy from layerprobe.analysis.confidence.methods import LayerProbe as LayerProbe
lazy from layerprobe.analysis.confidence.methods import Method as Method
lazy from layerprobe.analysis.confidence.methods import Probe as Probe
lazy from layerprobe.analysis.confidence.methods import Sampling as Sampling
lazy from layerprobe.analysis.confidence.result import ConfidenceResult as ConfidenceResult
lazy from layerprobe.analysis.confidence.study import confidence as confidence
lazy from layerprobe.analysis.confidence.tuning import Lora as Lora
lazy from layerprobe.analysis.confidence.tuning import LoraPrompt as LoraPrompt
lazy from layerprobe.analysis.metrics import ece as ece
lazy from layerprobe.analysis.pathways.figures import plot_flips as plot_flips
lazy from layerprobe.analysis.pathways.result import PathwaysResult as PathwaysResult
lazy from layerprobe.analysis.pathways.study import pathways as pathways
lazy from layerprobe.analysis.result import load_result as load_result
lazy from layerprobe.analysis.routing import routing as routing
lazy from layerprobe.analysis.routing_result import RoutingResult as RoutingResult
lazy from layerprobe.analysis.sweep import sweep as sweep
lazy from layerprobe.analysis.sweep_figures import plot_models as plot_models
lazy from layerprobe.analysis.sweep_result import SweepResult as SweepResult
lazy from layerprobe.data.examples import read_examples as read_examples
lazy from layerprobe.data.marking import mark_questions as mark_questions
lazy from layerprobe.data.questions import read_questions as read_questions
lazy from layerprobe.data.quiz import read_quiz as read_quiz
lazy from layerprobe.data.samples import cities as cities
lazy from layerprobe.data.samples import city_facts as city_facts
lazy from layerprobe.data.samples import city_questions as city_questions
lazy from layerprobe.errors import InputError as InputError
lazy from layerprobe.hooks.activations import Activations as Activations
lazy from layerprobe.hooks.capture import capture as capture
lazy from layerprobe.hooks.edits import Ablate as Ablate
lazy from layerprobe.hooks.edits import AddDirection as AddDirection
lazy from layerprobe.hooks.edits import Knockout as Knockout
lazy from layerprobe.hooks.edits import Patch as Patch
lazy from layerprobe.hooks.edits import ProjectOut as ProjectOut
lazy from layerprobe.hooks.generation import generate as generate
lazy from layerprobe.hooks.model import load_model as load_model
lazy from layerprobe.hooks.scoring import score_by_layer as score_by_layer
lazy from layerprobe.hooks.scoring import score_options as score_options
lazy from layerprobe.probes.estimators import LogisticProbe as LogisticProbe
lazy from layerprobe.probes.estimators import MassMeanProbe as MassMeanProbe
lazy from layerprobe.probes.sample_k import SampleK as SampleK
lazy from layerprobe.workers import distributed as distributed

__version__ = "0.1.0"
