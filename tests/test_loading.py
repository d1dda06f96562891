"""Every way to give a model leads to the same values."""

import copy
import json

import peft
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from transformer_lens.model_bridge import TransformerBridge

import layerprobe as lp


def test_a_folder_a_bridge_and_a_module_agree(llama, llama_folder, texts):
    wanted = tiny.expected(llama, texts)
    bridge = TransformerBridge.boot_transformers(str(llama_folder), device="cpu")
    for source in (llama_folder, str(llama_folder), bridge, torch.compile(lp.load_model(llama_folder).module)):
        assert tiny.relative_error(lp.capture(lp.load_model(source), texts).tensor(), wanted) < 1e-4


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_bridge_has_every_site(family, texts, tmp_path):
    sites, folder = ["resid_pre", "resid_mid", "attn_out", "mlp_out", "z", "ln_final"], tiny.saved(tmp_path, family)
    bridge = TransformerBridge.boot_transformers(str(folder), device="cpu")
    found, wanted = (lp.capture(source, texts, site=sites) for source in (bridge, folder))
    for site in sites:
        assert tiny.relative_error(found[site].tensor(), wanted[site].tensor()) < 1e-4


def test_a_device_map_with_offloaded_blocks(llama, llama_folder, texts, tmp_path):
    places = {f"model.layers.{layer}": "disk" if layer % 2 else "cpu" for layer in range(tiny.LAYERS)}
    places |= dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    model = lp.load_model(llama_folder, device_map=places)
    assert model.blocks[1].mlp.up_proj.weight.is_meta
    assert tiny.relative_error(lp.capture(model, texts, store=tmp_path).tensor(), tiny.expected(llama, texts)) < 1e-4


def test_an_adapter_folder_is_applied(llama, llama_folder, texts, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(llama_folder)
    adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    wanted = tiny.expected(lp.load_model(copy.deepcopy(adapted).merge_and_unload()), texts)
    assert tiny.relative_error(wanted, tiny.expected(llama, texts)) > 0.01
    for source in (tmp_path, adapted):
        assert tiny.relative_error(lp.capture(source, texts).tensor(), wanted) < 1e-4


def test_pickled_adapters_are_not_opened(llama_folder, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(llama_folder)
    peft.get_peft_model(base, peft.LoraConfig()).save_pretrained(tmp_path, safe_serialization=False)
    with pytest.raises(lp.InputError, match=r"adapter_model\.safetensors"):
        lp.load_model(tmp_path)


def test_a_cpu_computes_in_float32_whatever_the_checkpoint_holds(tmp_path):
    tiny.module().bfloat16().save_pretrained(tiny.saved(tmp_path))
    assert lp.load_model(tmp_path, device="cpu").dtype == torch.float32
    assert lp.load_model(tmp_path, dtype="bfloat16").dtype == torch.bfloat16


def test_missing_weights_are_never_left_random(tmp_path):
    file = tiny.saved(tmp_path) / "model.safetensors"
    weights = safetensors.torch.load(file.read_bytes())
    del weights["model.layers.1.mlp.up_proj.weight"]
    safetensors.torch.save_file(weights, file, {"format": "pt"})
    with pytest.raises(lp.InputError, match=r"no weights for 'model\.layers\.1\.mlp\.up_proj"):
        lp.load_model(tmp_path)


def test_pickled_weights_are_not_opened(tmp_path):
    (tiny.saved(tmp_path) / "model.safetensors").unlink()
    torch.save(tiny.module().state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(lp.InputError, match="safetensors"):
        lp.load_model(tmp_path)


def test_a_models_own_code_runs_only_when_asked(tmp_path):
    config = tiny.saved(tmp_path) / "config.json"
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | own))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(lp.InputError, match="trust_remote_code"):
        lp.load_model(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int3"}, "Unknown dtype"),
        ({"device": "abacus"}, "device 'abacus'"),
        ({"blocks": "x"}, "no list of 4"),
    ],
)
def test_bad_options(llama_folder, options, message):
    with pytest.raises(lp.InputError, match=message):
        lp.load_model(llama_folder, **options)


def test_unknown_models(tmp_path):
    for source in (tmp_path, tmp_path / "absent"):
        with pytest.raises(lp.InputError, match="Cannot load the model"):
            lp.load_model(source)
    with pytest.raises(lp.InputError, match="no tokenizer"):
        lp.load_model(tiny.module())
