"""Weights quantised by bitsandbytes and torchao."""

import pytest
import torch
from derive import LEAD, QUESTION, A, B, C
from peft import LoraConfig, get_peft_model
from serving import HISTORY, REQUEST, STORE, TOLERANCE, serve, stock_logits, text
from tiny import random_ids, save_tiny, tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TorchAoConfig

from chunkreuse import Engine, InputError, StoreConfig
from chunkreuse.methods import CacheBlend, Prefix
from chunkreuse.model.architecture import relative_error
from chunkreuse.model.identity import fingerprint
from chunkreuse.model.variants.quantised import rounds_inputs, schemes

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "initializer_range": 0.05}
IDS = random_ids(30, 0)
BITSANDBYTES = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True},
    "int8": {"load_in_8bit": True, "llm_int8_threshold": 0.0},
    "outliers": {"load_in_8bit": True},
}
TORCHAO = {
    "int8 weights": lambda ao: ao.Int8WeightOnlyConfig(),
    "fp8 weights": lambda ao: ao.Float8WeightOnlyConfig(),
    "int4 weights": lambda ao: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
    "int8 by row": lambda ao: ao.Int8DynamicActivationInt8WeightConfig(),
    "int8 by tensor": lambda ao: ao.Int8DynamicActivationInt8WeightConfig(granularity=ao.PerTensor()),
}
WORKING = ["nf4", "fp4", "int8", "int8 weights", "fp8 weights", "int4 weights", "int8 by row"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("full"), **SIZES)


@pytest.fixture(scope="module")
def unquantised(folder):
    return Engine.from_pretrained(folder, store=STORE)


def quantised(folder, scheme, **options):
    if scheme in TORCHAO:
        config = TorchAoConfig(TORCHAO[scheme](pytest.importorskip("torchao.quantization")))
    else:
        pytest.importorskip("bitsandbytes")
        config = BitsAndBytesConfig(**BITSANDBYTES[scheme])
    options = {"device_map": "cpu", "dtype": "float32"} | options
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, **options)


def assert_equals_stock(engine):
    """Through stored KV. Where inputs are rounded, the stock forward varies with a prompt's length."""
    stock = stock_logits(engine.model, IDS)
    engine.warm(text(IDS[:20]), Prefix())
    result = engine.prefill(text(IDS), Prefix())
    limit = 0.03 if rounds_inputs(engine.model) or stock.dtype.itemsize < 4 else TOLERANCE
    assert result.usage.reused == 20 and relative_error(result.logits, stock) < limit
    return result


def scales_of(module):
    weight = module.weight
    if hasattr(weight, "quant_state"):
        return weight.quant_state.absmax
    return weight.scale if hasattr(weight, "scale") else module.state.SCB


@pytest.mark.parametrize("scheme", WORKING)
def test_a_quantised_model_equals_its_stock_forward_and_counts_the_same_flops(
    folder, unquantised, scheme, tmp_path
):
    quantised(folder, scheme).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    loaded = Engine(quantised(folder, scheme), store=STORE)
    saved = Engine.from_pretrained(str(tmp_path), store=STORE)
    for engine in loaded, saved:
        result = assert_equals_stock(engine)
        assert relative_error(result.logits, stock_logits(unquantised.model, IDS)) > 10 * TOLERANCE
        assert serve(engine, CacheBlend(0.3)).flops == serve(unquantised, CacheBlend(0.3)).flops
        assert engine.reference_flops(100) == unquantised.reference_flops(100)
        whole = engine.prefill(REQUEST, CacheBlend(1)).logits
        assert relative_error(whole, stock_logits(engine.model, LEAD + C + A + B + QUESTION)) < 0.03
        assert len(schemes(engine.model)) == 1 and fingerprint(engine.model) == engine.fingerprint
        engine.check_weights()
        unquantised.reset()
    assert saved.fingerprint == Engine.from_pretrained(str(tmp_path), device_map="auto").fingerprint


@pytest.mark.parametrize("scheme", ["nf4", "int8 weights"])
def test_a_checkpoint_in_16_bits_runs_in_either_width(folder, scheme, tmp_path):
    quantised(folder, scheme, dtype="bfloat16").save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    for dtype in "bfloat16", None:
        assert_equals_stock(Engine.from_pretrained(str(tmp_path), dtype, store=STORE))


@pytest.mark.parametrize("scheme", ["nf4", "int8", "int8 weights", "int4 weights"])
def test_a_scale_is_part_of_the_model(folder, scheme, tmp_path):
    store = StoreConfig(device_gib=0.01, path=tmp_path)
    engine = Engine(model := quantised(folder, scheme), store=store)
    engine.warm(HISTORY, Prefix())
    assert Engine(quantised(folder, scheme), store=store).prefill(HISTORY, Prefix()).usage.reused
    scales_of(model.model.layers[0].mlp.up_proj).view(-1)[-1] += 1
    with pytest.raises(InputError, match="weights changed"):
        engine.prefill(REQUEST, Prefix())
    assert not Engine(model, store=store).prefill(HISTORY, Prefix()).usage.reused


def test_only_a_scheme_that_rounds_its_inputs_gets_the_wider_self_check(folder, unquantised):
    assert not rounds_inputs(unquantised.model)
    rounds = {scheme: rounds_inputs(quantised(folder, scheme)) for scheme in ("int8 weights", "int8 by row")}
    assert rounds == {"int8 weights": False, "int8 by row": True}


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        ("outliers", "bitsandbytes int8, has LLM.int8's outlier threshold of 6.0"),
        ("int8 by tensor", "torchao Int8Tensor, has one scale for all its inputs"),
    ],
)
def test_a_scheme_in_which_rows_affect_each_other_is_refused_by_name(folder, scheme, message, tmp_path):
    model = quantised(folder, scheme)
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    for make in lambda: Engine(model), lambda: Engine.from_pretrained(str(tmp_path)):
        with pytest.raises(InputError, match=message):
            make()


def test_an_outlier_threshold_that_is_set_later_is_refused(folder):
    engine = Engine(quantised(folder, "int8"), store=STORE)
    engine.model.model.layers[0].mlp.up_proj.state.threshold = 6.0
    with pytest.raises(InputError, match="weights changed"):
        engine.prefill(text(IDS), Prefix())


def test_quantising_in_place_needs_a_new_engine():
    ao = pytest.importorskip("torchao.quantization")
    engine = Engine(model := tiny_model(**SIZES), store=STORE)
    ao.quantize_(model, ao.Int8WeightOnlyConfig())
    ao.quantize_(model, ao.IntxWeightOnlyConfig(), lambda module, _: isinstance(module, torch.nn.Embedding))
    with pytest.raises(InputError, match="weights changed"):
        engine.prefill(text(IDS), Prefix())
    assert_equals_stock(Engine(model, store=STORE))


def test_an_adapter_on_4_bit_weights_works(folder):
    config = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = get_peft_model(quantised(folder, "nf4"), config).eval()
    engine = Engine(model.get_base_model(), store=STORE)
    adapted = assert_equals_stock(engine)
    with model.disable_adapter():
        assert relative_error(assert_equals_stock(engine).logits, adapted.logits) > 0.1


def test_quantised_weights_that_are_offloaded_are_refused(folder):
    from accelerate import cpu_offload

    model = cpu_offload(quantised(folder, "int8 weights"), torch.device("cpu"))
    with pytest.raises(InputError, match="quantised by torchao Int8Tensor, is offloaded too"):
        Engine(model)


def test_a_folder_whose_library_is_missing_names_it(tmp_path, monkeypatch):
    model = tiny_model(**SIZES)
    model.config.quantization_config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    model.save_pretrained(tmp_path)
    monkeypatch.setattr("transformers.quantizers.quantizer_bnb_4bit.is_bitsandbytes_available", lambda: False)
    with pytest.raises(InputError, match=r"cannot load the model .* bitsandbytes"):
        Engine.from_pretrained(str(tmp_path))


def test_other_libraries_are_refused_by_name():
    model = tiny_model()
    model.is_quantized, model.quantization_method = True, "gptq"
    with pytest.raises(InputError, match="quantised by gptq: only bitsandbytes and torchao"):
        Engine(model)


@pytest.mark.filterwarnings("ignore")
def test_torchs_own_dynamic_quantisation_is_refused_by_name():
    model = pytest.importorskip("torch.ao.quantization").quantize_dynamic(tiny_model(), {torch.nn.Linear})
    with pytest.raises(InputError, match=r"q_proj is quantised by torch\.ao"):
        Engine(model)
