"""Each scheme against its makers' own reader, which test_quantised.py's checkpoints are held to here."""

import copy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from checkout import LOCKS
from oracle import GREEDY, assert_greedy_match, prompt
from quantised_models import CASES, EVEN, edit_config
from safetensors.torch import load_file
from tiny_models import build_model, save_checkpoint

from build_tools.fetch.environments import locked_environment
from engine import SamplingParams

pytestmark = [
    pytest.mark.skipif(sys.version_info < (3, 11), reason="the makers' libraries need Python 3.11"),
    pytest.mark.filterwarnings("ignore:You passed `quantization_config`"),
]

APART = [case for case in CASES if case.startswith(("awq", "gptq")) or case == "ct w4 act-order"]


def generate(llm):
    return llm.generate(prompt(30), SamplingParams(**GREEDY, max_tokens=2, prompt_logprobs=1))


def widened(folder, settings):
    """A plain model with the weights that transformers reads, since its own would round the activations too."""
    read = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, quantization_config=settings)
    model = build_model(
        transformers.LlamaConfig.from_dict(read.config.to_dict() | {"quantization_config": None}), seed=1
    )
    model.load_state_dict({name: read.state_dict()[name] for name in model.state_dict()})
    return model


def assert_same_weights(read, expected):
    torch.testing.assert_close(read.state_dict(), expected.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("case", [case for case in CASES if case.startswith("ct") and case not in APART])
def test_compressed_tensors_reads_the_same_weights(quantised, case):
    """It chooses each layer's group too. transformers would read every layer of a mixed checkpoint with the first."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    (folder, expected), model = quantised(case), build_model(EVEN)
    apply_quantization_config(model, QuantizationConfig.model_validate(CASES[case][0]))
    tensors = load_file(folder / "model.safetensors")
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Embedding):
            stored = {key.removeprefix(f"{name}."): each for key, each in tensors.items() if key.startswith(f"{name}.")}
            if scheme := getattr(layer, "quantization_scheme", None):
                reader = BaseCompressor.get_value_from_registry(scheme.format or CASES[case][0]["format"])
                stored = reader.decompress(stored | {"weight_scale": stored["weight_scale"].float()}, scheme)
            torch.testing.assert_close(stored["weight"], expected.get_submodule(name).weight.data, atol=0, rtol=0)


def test_transformers_reads_the_same_fp8_blocks(quantised):
    folder, model = quantised("fp8 block")
    assert_same_weights(widened(folder, transformers.FineGrainedFP8Config(dequantize=True)), model)


def test_fp8_by_tensor_under_transformers_names_matches_it(quantised, copied, load):
    tensors = load_file(quantised("fp8 tensor")[0] / "model.safetensors")
    names = {
        name: name.replace("weight_scale", "weight_scale_inv").replace("input_scale", "activation_scale")
        for name in tensors
    }
    folder = copied("fp8 tensor", dict.fromkeys(tensors) | {names[name]: tensor for name, tensor in tensors.items()})
    edit_config(folder, quantization_config=CASES["fp8 tensor"][0] | {"weight_block_size": None})
    read = widened(folder, transformers.FineGrainedFP8Config(dequantize=True))
    assert_same_weights(read, quantised("fp8 tensor")[1])
    assert_greedy_match(read, generate(load(folder)))


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "W8A16", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_what_compressed_tensors_writes_loads(load, warned, tmp_path, preset):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    config = copy.deepcopy(EVEN)
    config.intermediate_size = 256
    model = build_model(config)
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"]))
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if name.endswith("_scale"):
            tensor.uniform_(1, 2, generator=generator).mul_(0.03 if "W4" in preset else 0.002)
        elif name.endswith("weight_zero_point") and preset.endswith("ASYM"):
            tensor.random_(-2, 3, generator=generator)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    read = widened(tmp_path, transformers.CompressedTensorsConfig(dequantize=True))
    assert_greedy_match(read, generate(load(tmp_path)))
    assert len(warned()) == (preset == "FP8")


@pytest.fixture(scope="module")
def makers(quantised, tiny_model, tmp_path_factory):
    """Folders by case, each with the matrices that its maker read, from locks/makers-*.txt. GPTQModel wrote one."""
    root = tmp_path_factory.mktemp("makers")
    folders = {case: shutil.copytree(quantised(case)[0], root / str(index)) for index, case in enumerate(APART)}
    for case in ("gptq act-order", "gptq 8 bits by channel"):
        # GPTQModel reads asymmetric version 1 only under its own name. With no zero of 0, the bytes are the same.
        edit_config(folders[case], quantization_config=CASES[case][0] | {"meta": {"quantizer": ["gptqmodel:2.2.0"]}})
    save_checkpoint(copy.deepcopy(EVEN), root / "ordinary")
    for folder in (root / "ordinary", *folders.values()):
        transformers.AutoTokenizer.from_pretrained(tiny_model).save_pretrained(folder)
    folders = {"written": root / "written"} | folders
    environment, script = locked_environment(LOCKS, "makers"), Path(__file__).parents[2] / "support/makers_reader.py"
    # With two cores, GPTQModel's default is fewer workers than it then asks for.
    variables = environment.variables() | {"GPTQMODEL_CPU_WORKERS": "2", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    command = [environment.python, script, root / "ordinary", *folders.values()]
    done = subprocess.run(
        command, cwd=root, env=variables | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return folders


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("case", APART)
def test_autoawq_gptqmodel_and_an_older_compressed_tensors_read_the_same_weights(quantised, makers, case):
    read, model = torch.load(makers[case] / "makers.pt"), quantised(case)[1]
    assert len(read) >= 13
    torch.testing.assert_close(read, {name: model.get_submodule(name).weight.data for name in read}, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_what_gptqmodel_writes_loads(makers, load, warned):
    folder, model = makers["written"], build_model(copy.deepcopy(EVEN), seed=1)
    read = {f"{name}.weight": weight for name, weight in torch.load(folder / "makers.pt").items()}
    tensors = load_file(folder / "model.safetensors") | read
    model.load_state_dict({name: tensors[name] for name in model.state_dict()})
    assert_greedy_match(model, generate(load(folder)))
    assert warned() == []
