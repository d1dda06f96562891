import gc

import matplotlib
import pytest
import tiny
import torch
from matplotlib import pyplot

import layerprobe as lp
from layerprobe.hooks import runner

matplotlib.use("Agg")
torch.set_num_threads(1)  # tests run side by side


def pytest_collection_finish():
    gc.freeze()  # or every full collection would go through all that torch and transformers import


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERPROBE_STORE", str(tmp_path / "default-store"))
    yield
    pyplot.close("all")


@pytest.fixture
def llama():
    return tiny.model()


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    return tiny.saved(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def texts():
    """Shared prefixes, a repeat, a text that begins another, and an end token inside a text."""
    return [*lp.cities().texts[:24], "The city of", "Hi", "a</s>b</s>", "Hi", "The city of Paris is in France. " * 3]


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command line in this process, and returns its exit code and all that it printed."""
    from layerprobe.cli import main

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["layerprobe", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        code = stopped.value.code
        return (1, code) if isinstance(code, str) else (code, "".join(capsys.readouterr()))

    return run


@pytest.fixture
def passes(monkeypatch):
    """Gets the ids of every forward pass."""
    seen, forward = [], runner.forward
    monkeypatch.setattr(runner, "forward", lambda *args: seen.append(args[1].ids) or forward(*args))
    return seen
