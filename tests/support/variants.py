"""What the distributed tests make of a checkpoint. They run where neither peft nor compressed-tensors is installed."""

import json
from contextlib import ExitStack, nullcontext

import torch
import transformers
from quantised_models import Form, _stored, compressed, edit_config, group
from safetensors.torch import save_file

from engine import LoRARequest


def _load(checkpoint):
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)


def _projections(model):
    layers = {path: module for path, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    del layers["lm_head"]
    assert layers, "this model has no layers that a variant can change"
    return layers


class Plain:
    note = None

    def __init__(self, checkpoint, folder):
        self.model, self.options = checkpoint, {}

    def adapter(self, index):
        """That of the prompt in this place."""

    def prepare(self, oracle):
        """Change transformers' model for all prompts."""

    def applied(self, oracle, index):
        """Change it for one."""
        return nullcontext()


class Adapted(Plain):
    """The prompts take turns between two adapters and none."""

    RANKS = (8, 3)
    note = f"adapters of ranks {RANKS} on every projection"

    def __init__(self, checkpoint, folder):
        self.model, self.options = checkpoint, {"enable_lora": True, "max_loras": len(self.RANKS)}
        layers, generator = _projections(_load(checkpoint)), torch.Generator().manual_seed(0)
        self._factors, self._requests = [{}], [None]
        for rank in self.RANKS:
            factors, tensors = {}, {}
            for path, layer in layers.items():
                down = torch.randn(rank, layer.in_features, generator=generator) / rank**0.5
                up = torch.randn(layer.out_features, rank, generator=generator) * 0.02 * layer.weight.data.std()
                factors[path] = down, 2 * up
                tensors |= {f"base_model.model.{path}.lora_{s}.weight": f for s, f in (("A", down), ("B", up))}
            (place := folder / str(rank)).mkdir()
            save_file(tensors, place / "adapter_model.safetensors")
            settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}
            (place / "adapter_config.json").write_text(json.dumps(settings))
            self._factors.append(factors)
            self._requests.append(LoRARequest(place.name, rank, place))

    def adapter(self, index):
        return self._requests[index % len(self._requests)]

    def applied(self, oracle, index):
        hooks = ExitStack()
        for path, (down, up) in self._factors[index % len(self._factors)].items():

            def add_term(_, inputs, output, down=down, up=up):
                return output + inputs[0] @ down.to(output).T @ up.to(output).T

            hooks.enter_context(oracle.get_submodule(path).register_forward_hook(add_term))
        return hooks


class Rounded(Plain):
    GROUP = 64
    note = f"4-bit weights in groups of {GROUP}"

    def __init__(self, checkpoint, folder):
        self.model, self.options = folder, {}
        model = _load(checkpoint)
        tensors = {name: value.clone() for name, value in model.state_dict().items()}
        for path in _projections(model):
            codes, scales = self._round(tensors.pop(f"{path}.weight"))
            stored = _stored(
                Form("packed", 4, self.GROUP), codes.flatten(1).long() + 8, scales[..., 0], None, None, False
            )
            tensors |= {f"{path}.{name}": value.contiguous() for name, value in stored.items()}
        model.config.save_pretrained(folder)
        save_file(tensors, folder / "model.safetensors")
        edit_config(folder, quantization_config=compressed(group(4, "group", group_size=self.GROUP)))

    def prepare(self, oracle):
        for layer in _projections(oracle).values():
            codes, scales = self._round(layer.weight.data.cpu())
            layer.weight.data.copy_((codes * scales).flatten(1))

    def _round(self, weight):
        groups = weight.unflatten(1, (-1, self.GROUP))
        scales = (groups.abs().amax(2, keepdim=True) / 7).clamp(min=1e-4).half().float()
        return (groups / scales).round(), scales


VARIANTS = {None: Plain, "lora": Adapted, "w4a16": Rounded}
