"""Which layers are quantised and how, from a quantization_config or the `quantization` option."""

import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

from engine import errors
from engine.checkpoints.files import checks_of
from engine.config import QUANTIZATIONS
from engine.errors import ConfigError, ModelError
from engine.layers.checkpoint import Layout, Scheme, Width

# A smaller group is padded to a kernel's block, and its weights would no longer be narrow.
_LEAST_GROUP = 16
_MOST_GROUP = 2**30
_EMBEDDING = r"(.*\.)?(embed_tokens|embed_in|wte|word_embeddings)$|embed$"
_HEAD = r"(.*\.)?(lm_head|embed_out)$|head$"
# Rounding it would save next to nothing, and change which experts are chosen.
ROUTER = r".*\.(gate|router|shared_expert_gate)(\.\w+)?$"
_IN_A_LAYER = r".*\.\d+\."
# How the weights were calibrated, and which kernels their maker would run.
_CHANGES_NOTHING = re.compile(
    r"act_group_aware|backend|batch_size|block_name_to_quantize|cache_block_outputs|damp_.*|dataset|dequantize"
    r"|(disable|use)_exllama.*|do_fuse|exllama_config|fuse_max_seq_len|global_compression_ratio"
    r"|max_input_length|meta|model_.*|module_name_preceding_first_block|modules_to_fuse|pad_token_id"
    r"|run_compressed|scale_fmt|static_groups|tokenizer|true_sequential|use_cuda_fp16|use_optimized_inference|version"
)
# Any other setting is taken for a label, as transformers takes it. These words say that the weights alone would not do.
_ALTERS_THE_MODEL = re.compile(r"rotat|hadamard|transform(?!er)|permut|online")
_UNSUPPORTED = {
    "transform_config": "transforms",
    "rotation": "rotations",
    "moe_sparsity_config": "pruned experts",
    "adapter": "an adapter that corrects the weights",
    "is_marlin_format": "weights repacked for Marlin",
    "activation": "quantised activations",
    "input_activations": "quantised activations",
    "output_activations": "quantised outputs",
}
_FP8_CACHE = {"type": "float", "num_bits": 8}
_MXFP4 = Scheme("mxfp4", "fp4", 32)
_CURE = "Use FP8, W4A16, W8A16, AWQ or GPTQ weights, or ordinary ones with the quantization option."

check = checks_of("quantization_config")


class Rule(NamedTuple):
    layers: re.Pattern[str]
    """Matches from the start of a layer's name."""
    scheme: Scheme | None
    """None leaves them alone."""


@dataclass(frozen=True)
class Quantisation:
    method: str
    rules: tuple[Rule, ...]
    usual: Scheme | None = None
    """For a layer that no rule names and that is stored quantised even so."""
    unknown: tuple[str, ...] = ()
    """Settings that were neither read nor refused."""
    fp8_cache: bool = False
    """It was made for an FP8 cache, and stores that cache's scales."""

    @property
    def schemes(self) -> set[Scheme]:
        return {rule.scheme for rule in self.rules if rule.scheme}

    @property
    def rounds(self) -> bool:
        """Whether the stored weights are ordinary ones."""
        return any(scheme.layout == "rounded" for scheme in self.schemes)

    def scheme(self, layer: str, otherwise: Scheme | None = None) -> Scheme | None:
        """That of the first rule to match."""
        return next((rule.scheme for rule in self.rules if rule.layers.match(layer)), otherwise)


def choose_quantisation(settings: Any, option: str | None, kv_cache_dtype: str = "auto") -> Quantisation | None:
    """The option rounds an ordinary checkpoint or, as in vLLM, names what a quantised one already is."""
    stored = read_quantisation(settings)
    if stored and stored.fp8_cache and kv_cache_dtype != "fp8":
        raise ModelError(
            "quantization_config has scales for an FP8 KV cache (kv_cache_scheme). "
            f"Give {errors.option('kv_cache_dtype', 'fp8')} to use them, "
            f"or {errors.option('hf_overrides', {'quantization_config': {'kv_cache_scheme': None}})} to do without."
        )
    if stored is None or not stored.rules:
        if option is not None and option not in QUANTIZATIONS:
            raise ConfigError(
                f"quantization cannot be {option!r} for a checkpoint that is not quantised. "
                f"To round it as it loads, use one of {', '.join(QUANTIZATIONS)}."
            )
        return _rounding(option) if option else None
    names = {stored.method, stored.method.replace("-", "_")}
    names |= {f"{stored.method}_marlin"} if stored.method in ("awq", "gptq") else set()
    names |= {"fp8"} if all(scheme.width == "fp8" for scheme in stored.schemes) else set()
    if option is not None and option not in names:
        raise ConfigError(
            f"quantization cannot be {option!r} for a checkpoint that is already quantised as {stored.method}. "
            "Leave it out."
        )
    return stored


def _rounding(width: Any) -> Quantisation:
    scheme = Scheme("rounded", width, activations="dynamic")
    tables = None if width == "fp8" else replace(scheme, width="int8")
    return Quantisation(
        width, (_rule(_EMBEDDING, tables), _rule(_HEAD, tables), _rule(ROUTER, None), _rule("", scheme))
    )


def read_quantisation(settings: Any) -> Quantisation | None:
    """What a model's config says of its weights. A scheme that cannot run is refused by name."""
    if not (raw := getattr(settings, "quantization_config", None)):
        return None
    left = _Settings("the whole", raw)
    unnamed = "bitsandbytes" if left.keys() & {"load_in_4bit", "load_in_8bit"} else None
    method = left.text("quant_method method", "mlx" if getattr(settings, "quantization", None) == raw else unnamed)
    if method not in _METHODS:
        _refuse(f"the quant_method {method!r}")
    left.refuse_features()
    cache = left.take("kv_cache_scheme", None)
    if cache and cache != "static" and not (isinstance(cache, Mapping) and cache.items() >= _FP8_CACHE.items()):
        _refuse("a KV cache that is not FP8 (kv_cache_scheme)")
    if cache and method == "compressed-tensors" and not left.get("config_groups"):
        return Quantisation(method, (), fp8_cache=True)
    quantisation = replace(_METHODS[method](left), fp8_cache=bool(cache))
    unknown = [name for name, value in left.items() if value and not _CHANGES_NOTHING.fullmatch(name)]
    if altering := next(filter(_ALTERS_THE_MODEL.search, unknown), None):
        _refuse(f"the setting {altering}")
    return replace(quantisation, unknown=tuple(unknown))


class _Settings(dict[str, Any]):
    """One JSON object. Each setting is checked as it is taken out."""

    def __init__(self, name: str, raw: object) -> None:
        super().__init__(_object(name, raw))

    def refuse_features(self) -> None:
        for feature, meaning in _UNSUPPORTED.items():
            if self.get(feature):
                _refuse(f"{meaning} ({feature})")

    def take(self, names: str, default: Any) -> Any:
        """`names` is a setting's spellings, with spaces between. null counts as unset."""
        given = [value for name in names.split() if (value := self.pop(name, None)) is not None]
        return given[0] if given else default

    def text(self, names: str, default: str | None) -> str:
        if not isinstance(value := self.take(names, default), str):
            check.refuse(names.split()[0], "a name", value)
        return value.lower()

    def flag(self, name: str, default: bool) -> bool:
        return check.flag(name, self.take(name, default))

    def names(self, names: str) -> list[str]:
        return _names(names.split()[0], self.take(names, []))

    def width(self, names: str, default: int | None) -> Width:
        if (bits := check.integer(names.split()[0], self.take(names, default), 1)) not in (4, 8):
            _refuse(f"weights of {bits} bits")
        return "int4" if bits == 4 else "int8"

    def group(self, names: str, default: int | None) -> int:
        size = self.take(names, default)
        return 0 if size == -1 else check.integer(f"{names.split()[0]}, unless -1,", size, _LEAST_GROUP, _MOST_GROUP)

    def block(self, name: str, scheme: Scheme) -> Scheme:
        size = self.take(name, None)
        if isinstance(size, str) and re.fullmatch(r"[0-9]{1,9}x[0-9]{1,9}", size):
            size = [int(side) for side in size.split("x")]
        if not isinstance(size, list | tuple) or len(size) != 2:
            check.refuse(name, "a pair such as [128, 128]", size)
        height = check.integer(f"the height in {name}", size[0], 1, _MOST_GROUP)
        group = check.integer(f"the width in {name}", size[1], _LEAST_GROUP, _MOST_GROUP)
        return replace(scheme, height=height, group=group)

    def left_alone(self) -> list[Rule]:
        """An entry names a layer, or anything that holds it, by any whole parts of its name."""
        entries = self.names("modules_to_not_convert") + self.names("ignored_layers")
        return [_rule(rf"(.*\.)?({entry.removeprefix('*.').removesuffix('.')})(\.|$)", None) for entry in entries]


def _fp8(settings: _Settings) -> Quantisation:
    if (kind := settings.text("fmt format", "e4m3")) not in ("e4m3", "float8_e4m3fn"):
        _refuse(f"FP8 in the format {kind!r}")
    activations: Any = settings.text("activation_scheme", "dynamic")
    check.choice("activation_scheme", activations, ("dynamic", "static"))
    scheme = Scheme("plain", "fp8", activations=activations)
    if settings.get("weight_block_size") is not None:
        scheme = settings.block("weight_block_size", scheme)
    kind = check.choice("expert_dtype", settings.text("expert_dtype", "fp8"), ("fp8", "fp4"))
    experts = [_rule(r".*\.experts\.", _MXFP4)] if kind == "fp4" else []
    return Quantisation("fp8", (*settings.left_alone(), *experts, _rule(_IN_A_LAYER, scheme)), scheme)


def _mxfp4(settings: _Settings) -> Quantisation:
    scheme = replace(_MXFP4, layout="mxfp4_blocks")
    return Quantisation("mxfp4", (*settings.left_alone(), _rule(r".*\.experts\.", scheme)))


def _awq(settings: _Settings) -> Quantisation:
    version = "llm-awq" if settings.get("backend") == "llm-awq" else "gemm"
    if (version := settings.text("version checkpoint_format format", version)) != "gemm":
        _refuse(f"AWQ's {version!r} layout, in place of 'gemm'")
    settings.take("desc_act sym", None)  # transformers writes GPTQ's settings here too.
    if settings.width("bits w_bit", 4) != "int4":
        _refuse("AWQ weights of 8 bits")
    scheme = Scheme("awq", "int4", settings.group("group_size q_group_size", 128))
    scheme = replace(scheme, symmetric=not settings.flag("zero_point", True))
    return Quantisation("awq", _gptq_rules(settings, scheme), scheme)


def _gptq(settings: _Settings) -> Quantisation:
    layout: Layout
    match settings.text("checkpoint_format format", "gptq"):
        case "gptq":
            layout = "gptqmodel" if "gptqmodel:" in str(settings.get("meta")) else "gptq"
        case "gptq_v2":
            layout = "gptq_v2"
        case other:
            _refuse(f"GPTQ's {other!r} layout, in place of 'gptq' or 'gptq_v2'")
    scheme = Scheme(layout, settings.width("bits wbits", None), settings.group("group_size", -1))
    scheme = replace(scheme, symmetric=settings.flag("sym", True), act_order=settings.flag("desc_act", False))
    return Quantisation("gptq", _gptq_rules(settings, scheme), scheme)


def _gptq_rules(settings: _Settings, usual: Scheme) -> tuple[Rule, ...]:
    if (word := settings.text("pack_dtype", "int32")).removeprefix("torch.") != "int32":
        _refuse(f"codes packed into {word}, in place of int32")
    rules = settings.left_alone()
    for pattern, changes in _object("dynamic", settings.take("dynamic", {})).items():
        if pattern.startswith("-:"):
            rules.append(_rule(pattern[2:], None))
            continue
        own = _Settings(f"dynamic's {pattern}", changes)
        own.refuse_features()
        scheme = replace(usual, width=own.width("bits", usual.bits), group=own.group("group_size", usual.group or -1))
        if usual.layout == "awq" and scheme.bits == 8:
            _refuse("AWQ weights of 8 bits")
        order, symmetric = own.flag("desc_act", usual.act_order), own.flag("sym", usual.symmetric)
        rules.append(_rule(pattern.removeprefix("+:"), replace(scheme, act_order=order, symmetric=symmetric)))
    if settings.flag("lm_head", False):
        rules.append(_rule(_HEAD, usual))
    if not isinstance(stages := settings.take("modules_in_block_to_quantize", []), list):
        check.refuse("modules_in_block_to_quantize", "a list of lists of names", stages)
    only = [re.escape(name) for stage in stages for name in _names("each of modules_in_block_to_quantize", stage)]
    return (*rules, _rule(_IN_A_LAYER + (f"({'|'.join(only)})$" if only else ""), usual))


def _compressed_tensors(settings: _Settings) -> Quantisation:
    sparsity = _object("sparsity_config", settings.take("sparsity_config", {}))
    if sparsity and sparsity.get("format") != "dense":  # Which stores its zeros like any other weight.
        _refuse(f"sparsity in the format {reprlib.repr(sparsity.get('format'))} (sparsity_config)")
    if (status := settings.text("quantization_status", "compressed")) not in ("compressed", "frozen"):
        _refuse(f"weights whose quantization_status is {status!r}, in place of 'compressed'")
    form = settings.text("format", "dense")
    targets: dict[str, Scheme] = {}
    for name, raw in _object("config_groups", settings.take("config_groups", None)).items():
        group = _Settings(name, raw)
        targets |= dict.fromkeys(group.names("targets"), _compressed_scheme(group, group.text("format", form)))
        group.refuse_features()
    if not targets:
        check.refuse("config_groups", "one group or more, with targets", {})
    # As its maker chooses: a layer's name, then the patterns in alphabetical order, then its class.
    order = sorted(targets, key=lambda target: (target in _CLASSES, target.startswith("re:"), target))
    rules = [_target(target, None) for target in settings.names("ignore")]
    rules += [_target(target, targets[target]) for target in order]
    usual, *others = set(targets.values())
    return Quantisation("compressed-tensors", tuple(rules), None if others else usual)


def _compressed_scheme(group: _Settings, form: str) -> Scheme:
    if form not in ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized"):
        _refuse(f"compressed-tensors' format {form!r}")
    if not group.get("weights"):
        group.refuse_features()
    weights = _Settings("weights", group.take("weights", None))
    kind, width = weights.text("type", "int"), weights.width("num_bits", 8)
    if kind != "int" and (kind, width) != ("float", "int8"):
        _refuse(f"{kind} weights of {width[-1]} bits")
    scheme = Scheme("pack-quantized" if form == "pack-quantized" else "plain", width if kind == "int" else "fp8")
    size = weights.get("group_size")
    match weights.text("strategy", "channel" if size in (None, -1) else "group"):
        case "group":
            scheme = replace(scheme, group=weights.group("group_size", None))
        case "block":
            scheme = weights.block("block_structure", scheme)
        case strategy if strategy not in ("tensor", "channel"):
            _refuse(f"scales by {strategy!r}")
    order, symmetric = weights.take("actorder", False) in (True, "group", "dynamic"), weights.flag("symmetric", True)
    if weights.get("dynamic"):
        _refuse("weights with dynamic scales")
    if scheme.width == "fp8" and (scheme.layout != "plain" or not symmetric):
        _refuse("FP8 weights that are packed or asymmetric")
    scheme = replace(scheme, symmetric=symmetric, act_order=order)
    if not (raw := group.take("input_activations", None)):
        return scheme
    inputs = _Settings("input_activations", raw)
    input_kind, bits = inputs.text("type", "int"), check.integer("num_bits", inputs.take("num_bits", 8), 1)
    if (scheme.width, input_kind, bits) != ("fp8", "float", 8):
        _refuse(f"W{scheme.bits}A{bits}, with {kind} weights and {input_kind} input_activations")
    return replace(scheme, activations="dynamic" if inputs.get("dynamic") else "static")


_CLASSES = {"Embedding": _EMBEDDING, "Linear": f"(?!{_EMBEDDING})"}
_METHODS: dict[str, Callable[[_Settings], Quantisation]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": _mxfp4,
    "awq": _awq,
    "gptq": _gptq,
}


def _target(target: str, scheme: Scheme | None) -> Rule:
    return _rule(target[3:] if target.startswith("re:") else _CLASSES.get(target, re.escape(target) + "$"), scheme)


def _rule(pattern: str, scheme: Scheme | None) -> Rule:
    try:
        return Rule(re.compile(pattern), scheme)
    except (re.error, OverflowError, RecursionError) as error:
        check.refuse("each list of layers", f"names or regular expressions ({error})", pattern)


def _object(name: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        check.refuse(name, "an object", value)
    return value


def _names(name: str, value: object) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(entry, str) for entry in value):
        check.refuse(name, "a list of names", value)
    return value


def _refuse(feature: str) -> NoReturn:
    raise ModelError(f"quantization_config has {feature}, which is not supported. {_CURE}")
