"""The store gives back what a fresh pass would, or does the pass."""

import errno
import json
import multiprocessing
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import tiny
import torch

import layerprobe as lp
from layerprobe.hooks import store as storage
from layerprobe.hooks.store import Store

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("layerprobe.hooks.capture._CHUNK_BYTES", 5 * 4 * tiny.WIDTH * tiny.LAYERS)


def shards(store):
    return sorted(store.glob("*/*.safetensors"))


def assert_true_to(model, texts, store, **options):
    stored, fresh = (lp.capture(model, texts, store=place, **options).tensor() for place in (store, None))
    assert tiny.relative_error(stored, fresh) < (1e-4 if lp.load_model(model).dtype == torch.float32 else 1e-2)
    return stored


def test_a_repeat_runs_nothing_and_new_rows_cost_only_themselves(llama, texts, store, passes):
    first = lp.capture(llama, texts, store=store).tensor()
    passes.clear()
    assert torch.equal(lp.capture(llama, texts[::-1], store=store).tensor(), first.flip(1))
    assert torch.equal(lp.capture(llama, texts[3:9], layers=[1, 3], store=store).tensor(), first[[1, 3], 3:9])
    assert not passes
    more = lp.capture(llama, ["A new one", *texts], store=store).tensor()
    assert [ids.tolist() for ids in passes] == [[llama.tokenizer("A new one").input_ids]]
    assert torch.equal(more[:, 1:], first)


def test_a_repeat_loads_no_weights(llama_folder, texts, store):
    first = lp.capture(llama_folder, texts, store=store).tensor()
    model = lp.load_model(llama_folder, lazy=True)
    assert torch.equal(lp.capture(model, texts, store=store).tensor(), first)
    assert not model.loaded


@pytest.mark.parametrize(
    "options", [{"position": "mean"}, {"position": 1}, {"site": "mlp_out"}, {"template": "Q: {text}"}, {"chat": True}]
)
def test_other_settings_give_other_values(llama, texts, store, options):
    first = assert_true_to(llama, texts, store)
    assert not torch.allclose(assert_true_to(llama, texts, store, **options), first)


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module.bfloat16(),
        lambda module: module.model.layers[0].mlp.up_proj.weight.data[3, 3].add_(1),
        lambda module: setattr(module.model.layers[0].self_attn, "scaling", 3.0),
        lambda module: module.model.rotary_emb.inv_freq.mul_(2),
    ],
)
def test_a_model_edited_in_memory_is_another_model(llama, texts, store, change):
    first = assert_true_to(llama, texts, store)
    change(llama.module)
    assert not torch.allclose(assert_true_to(llama, texts, store), first, atol=1e-4)


def test_an_adapter_on_and_off(texts, store):
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    model = lp.load_model(adapted := peft.get_peft_model(tiny.module(), config), tokenizer=tiny.tokenizer())
    first = assert_true_to(model, texts, store)
    with adapted.disable_adapter():
        assert not torch.allclose(assert_true_to(model, texts, store), first, atol=1e-3)


def test_a_folder_overwritten_in_place_with_its_dates_kept(texts, store, tmp_path):
    folder, other = tiny.saved(tmp_path / "model"), tiny.saved(tmp_path / "other", seed=1)
    first, weights = assert_true_to(folder, texts, store), folder / "model.safetensors"
    before = weights.stat()
    weights.write_bytes((other / weights.name).read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not torch.allclose(assert_true_to(folder, texts, store), first, atol=1e-3)


def test_a_checkpoint_in_another_dtype_is_one_model_whenever_it_loads(texts, store, tmp_path, passes):
    tiny.module().to(torch.bfloat16).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    model = lp.load_model(tmp_path / "model", dtype="float32", lazy=True)
    lp.capture(model, texts, store=store)
    passes.clear()
    lp.capture(model, texts, store=store)
    assert not passes


def test_a_config_edited_after_loading(texts, store, tmp_path):
    model = lp.load_model(tiny.saved(tmp_path / "model", "mistral"))
    assert_true_to(model, texts, store)
    model.module.config.sliding_window = 2
    assert tiny.relative_error(assert_true_to(model, texts, store), tiny.expected(model, texts)) < 1e-4


def test_autocast_does_not_reach_the_store(llama, texts, store):
    with torch.autocast("cpu", torch.bfloat16):
        lp.capture(llama, texts, store=store)
    assert_true_to(llama, texts, store)


def test_a_users_own_code_is_refused(llama, texts, store, monkeypatch):
    def assert_refused():
        with pytest.raises(lp.InputError, match="hook or a forward of your own"):
            lp.capture(llama, texts, store=store)

    for register in (llama.blocks[0].register_forward_hook, torch.nn.modules.module.register_module_forward_hook):
        with register(lambda module, args, output: output):
            assert_refused()
    monkeypatch.setattr(type(llama.blocks[0].mlp), "forward", lambda self, states: states)
    assert_refused()


def test_a_shard_that_cannot_be_read_just_now_is_kept(llama, texts, store, monkeypatch):
    lp.capture(llama, texts, store=store)
    (theirs,), keys_held = shards(store), storage._keys_held

    def refusing(path, names):
        if path == theirs:
            raise PermissionError
        return keys_held(path, names)

    monkeypatch.setattr(storage, "_keys_held", refusing)
    assert_true_to(llama, texts[:3], store)
    assert theirs.exists()


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("damage", ["empty", "cut", "value", "key"])
def test_a_damaged_shard_is_redone_alone(llama, texts, store, damage, caplog):
    first = lp.capture(llama, texts, store=store).tensor()
    victim, *others = shards(store)
    content, dates = bytearray(victim.read_bytes()), [path.stat().st_mtime_ns for path in others]
    content[{"value": len(content) // 2, "key": -1}.get(damage, 0)] ^= 1
    victim.write_bytes({"empty": b"", "cut": victim.read_bytes()[:-9]}.get(damage, content))
    assert torch.equal(lp.capture(llama, texts, store=store).tensor(), first)
    assert "damaged" in caplog.text
    assert [path.stat().st_mtime_ns for path in others] == dates


def test_damage_while_in_use_is_noticed(llama, texts, store):
    acts = lp.capture(llama, texts, store=store)
    shards(store)[0].unlink()
    with pytest.raises(lp.InputError, match="removed or damaged while in use"):
        acts.tensor()


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_full_disk_or_ctrl_c_keeps_what_was_finished(llama, texts, store, monkeypatch, fault):
    write = Path.write_bytes

    def until_full(path, content):
        write(path, content[: 9 if len(shards(store)) == 2 else None])
        if len(shards(store)) == 2:
            raise fault

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", until_full)
        with pytest.raises((lp.InputError, KeyboardInterrupt)):
            lp.capture(llama, texts, store=store)
    dates = {path: path.stat().st_mtime_ns for path in shards(store)}
    assert len(dates) == 2
    assert not list(store.glob("*/*partial"))
    assert torch.equal(lp.capture(llama, texts, store=store).tensor(), lp.capture(llama, texts).tensor())
    assert {path: path.stat().st_mtime_ns for path in dates} == dates


def test_disk_and_memory_are_checked_before_the_run(llama, texts, store, passes, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))
    for place, message in {store: "larger disk", None: "Pass store="}.items():
        with pytest.raises(lp.InputError, match=message):
            lp.capture(llama, texts, store=place)
    assert not passes


@pytest.mark.usefixtures("small_chunks")
def test_two_processes_share_a_store(llama, store, passes):
    texts, fork = lp.cities().texts[:200], multiprocessing.get_context("fork")
    jobs = [fork.Process(target=assert_true_to, args=(llama, part, store)) for part in (texts[:150], texts[50:])]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    assert [job.exitcode for job in jobs] == [0, 0]
    lp.capture(llama, texts, store=store)
    assert not passes


def test_clearing_touches_only_our_own_files(llama_folder, texts, store, cli):
    lp.capture(llama_folder, texts, store=store)
    theirs = [store / "notes.txt", shards(store)[0].with_name("mine.safetensors"), store / ("a" * 32) / "manifest.json"]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("{}")
    assert str(llama_folder) in cli("cache", "list", "--store", store)[1]
    assert "Cleared 0" in cli("cache", "clear", "--store", store, "--model", "another")[1]
    assert "Cleared 1" in cli("cache", "clear", "--store", store)[1]
    assert {path for path in store.rglob("*") if path.is_file()} == set(theirs)


def test_version_1_still_opens(llama, store):
    """The fixture holds "a" and "b" at layers 0 and 1, with the values 0 to 11."""
    shutil.copytree(FIXTURES / "store-v1", store)
    keys = lp.capture(llama, ["b", "a"]).keys
    (shelf,) = Store(store).shelves()
    assert shelf.select(keys, ["resid_post.1"]).read("resid_post.1").tolist() == [[9, 10, 11], [6, 7, 8]]
    (shelf.folder / "manifest.json").write_text(json.dumps(shelf.manifest() | {"version": 2}))
    with pytest.raises(lp.InputError, match="newer layerprobe"):
        Store(store).shelves()
