"""A model on disk or on the hub: its settings are cheap to read, its weights are not."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
lazy from peft import PeftModel

from layerprobe.errors import InputError, first_line, listing


class Checkpoint:
    """A hub name, a model folder or a PEFT adapter folder."""

    def __init__(self, name: str, revision: str | None, trust_remote_code: bool) -> None:
        self.name = self.base = name
        self.adapter = Path(name) if (Path(name) / "adapter_config.json").is_file() else None
        with self._explained():
            if self.adapter:
                (self.adapter / "adapter_model.safetensors").stat()  # without it, peft would open a pickle
                settings = json.loads((self.adapter / "adapter_config.json").read_bytes())
                self.base = settings["base_model_name_or_path"]
            self.folder = Path(transformers.utils.cached_file(self.base, "config.json", revision=revision)).parent
            # A hub snapshot is named after its commit: pin it, so that all files come from one revision.
            self.revision = None if Path(self.base).is_dir() else self.folder.name
            self._options = {"revision": self.revision or "main", "trust_remote_code": trust_remote_code}
            self.config = transformers.AutoConfig.from_pretrained(self.base, **self._options)

    def tokenizer(self) -> Any:
        own = self.adapter and (self.adapter / "tokenizer_config.json").is_file()
        with self._explained():
            return transformers.AutoTokenizer.from_pretrained(self.name if own else self.base, **self._options)

    @cached_property
    def generation_config(self) -> Any:
        try:
            return transformers.GenerationConfig.from_pretrained(self.base, revision=self._options["revision"])
        except OSError:  # the file is optional
            return transformers.GenerationConfig.from_model_config(self.config)

    def load(self, dtype: torch.dtype, device_map: Any) -> torch.nn.Module:
        architecture = getattr(transformers, (self.config.architectures or [""])[0], None)
        if "AutoModelForCausalLM" in getattr(self.config, "auto_map", {}) and architecture is None:
            architecture = transformers.AutoModelForCausalLM
        with self._explained():
            module, report = (architecture or transformers.AutoModel).from_pretrained(
                self.base,
                dtype=dtype,
                device_map=device_map,
                use_safetensors=True,
                output_loading_info=True,
                **self._options,
            )
        if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
            raise InputError(
                f"{self.name} has no weights for {listing(missing, 3)}, so they would be random. "
                "Save or download the checkpoint again."
            )
        if self.adapter:
            with self._explained():
                return PeftModel.from_pretrained(module, self.name)
        return module

    def stamps(self) -> set[tuple[str, int, int, int]]:
        """What changes whenever a file is written, even by a copy that keeps its size and date."""
        folders = filter(None, (self.folder, self.adapter))
        files = [path for folder in folders for path in folder.iterdir()]
        stats = {path: path.stat() for path in files if path.suffix in (".safetensors", ".json", ".py")}
        return {(str(path.resolve()), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats.items()}

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise InputError(
                f"{self.name} does not fit on this device. Pass device_map='auto' (--device-map auto) "
                "to spread it over several, or a smaller dtype."
            ) from error
        except Exception as error:  # the hub, JSON, safetensors and tokenizers each raise their own
            raise InputError(
                f"Cannot load the model {self.name!r} ({first_line(error)}). Give a hub name such as "
                "'HuggingFaceTB/SmolLM2-360M-Instruct', or a folder with config.json, a tokenizer and "
                "safetensors weights. Gated models need `hf auth login`, and models with their own "
                "code need trust_remote_code."
            ) from error
