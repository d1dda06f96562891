"""A sweep's best probe, with all that it takes to go from raw text to its predictions."""

from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from layerprobe.analysis.fitted import Fitted, check_same_model
from layerprobe.analysis.sweep.protocol import Protocol
from layerprobe.hooks.activations import Activations
from layerprobe.probes.calibration import scaled
from layerprobe.probes.crossfit import Fit
from layerprobe.probes.estimators import margins_to_log_probabilities
lazy from layerprobe.hooks.model import Model

_KEPT = ("model", "revision", "dtype", "template", "chat", "max_length", "spans")


class SavedProbe(Fitted):
    """``weights`` has ``coef`` and ``intercept``, for raw activations and before the ``temperature``."""

    KIND = "probe"

    @classmethod
    def of(cls, acts: Activations, layer: Any, fit: Fit, protocol: Protocol) -> Self | None:
        """None for an array, or for edited states, which no text alone leads to."""
        if acts.signature is None:
            return None
        settings = {name: acts.settings[name] for name in _KEPT} | {"site": acts.site, "layer": layer}
        settings |= {"pooling": acts.settings["position"], "temperature": fit.temperature if protocol.classes else None}
        settings |= {"classes": protocol.classes, "rare": protocol.rare, "n_examples": len(acts)}
        if (folder := Path(settings["model"])).is_dir():  # it will be used from elsewhere
            settings["model"] = str(folder.absolute())
        weights = {"coef": fit.estimator.coef_, "intercept": fit.estimator.intercept_}
        return cls(settings, weights | {"signature": acts.signature(f"{acts.site}.{layer}")})

    def predict(self, model: Model, acts: Activations) -> Float[np.ndarray, "example output"]:
        """Calibrated log-probabilities, or for a regression one column of values."""
        assert acts.signature
        layer = self.settings["layer"]
        check_same_model(model, acts.signature(f"{acts.site}.{layer}"), self.weights["signature"], self.settings)
        margins = acts.layer(layer).flatten(1).numpy() @ self.weights["coef"].T + self.weights["intercept"]
        if not self.settings["classes"]:
            return margins
        logs = margins_to_log_probabilities(margins[:, 0] if margins.shape[1] == 1 else margins)
        return scaled(logs, self.settings["temperature"])

    def __repr__(self) -> str:
        return f"SavedProbe({self.settings})"
