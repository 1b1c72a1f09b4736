"""From `speculative_config` to a source of drafts."""

from collections.abc import Callable
from dataclasses import replace

from engine.checkpoints.files import MERGE, ModelFiles
from engine.checkpoints.quantisation import choose_quantisation
from engine.config import EngineConfig
from engine.distributed.sharding import check_ranks
from engine.errors import ConfigError, ModelError, loading, option
from engine.executor.base import Executor
from engine.models.settings import read_settings
from engine.scheduling.draft_model import DraftModel
from engine.scheduling.repeats import Repeats
from engine.scheduling.speculation import DraftSource, Speculation
from engine.text.tokenizer import Tokenizer


def with_draft_folder(
    config: EngineConfig, hub: Callable[..., ModelFiles], vocab_size: int, tokenizer: Tokenizer | None
) -> EngineConfig:
    """Check and fetch the draft model, if there is one. In the result, the ranks find its folder."""
    if not (wanted := config.speculative) or not wanted.model:
        return config
    with loading(f"the draft model {wanted.model}"):
        files = hub(wanted.model, wanted.revision, tokenizer=tokenizer is not None)
        if files.is_adapter:
            raise ModelError(f"It is an adapter. {MERGE}")
        settings = read_settings(files.folder, warn=True)
        try:
            settings.dtype(config.dtype, config.device)
            choose_quantisation(settings.text, wanted.quantization, config.kv_cache_dtype)
            check_ranks(settings.text.num_attention_heads, config.tensor_parallel_size)
        except ConfigError as error:
            raise ConfigError(f"For the draft model {wanted.model}: {error}") from None
        if tokenizer and files.has_tokenizer:
            # Variants of one tokenizer often differ in their special tokens, which only costs a draft now and then.
            ours, theirs = (_plain_tokens(each) for each in (tokenizer, Tokenizer(files.folder)))
            fits = all(ours.get(token, text) == text for token, text in theirs.items())
        else:
            fits = settings.text.vocab_size == vocab_size
        if not fits:
            raise ModelError(
                f"Its vocabulary is not that of {config.model}. In {option('speculative_config')}, name a model with "
                'the same tokenizer, or use the method "ngram".'
            )
        if config.load_format != "dummy":
            files.fetch_weights()
    return replace(config, speculative_config={**(config.speculative_config or {}), "model": str(files.folder)})


def _plain_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    return {token: text for text, token in tokenizer.wrapped.get_vocab().items() if token not in tokenizer.added_tokens}


def speculation(config: EngineConfig, executor: Executor) -> Speculation | None:
    if not (wanted := config.speculative):
        return None
    source: DraftSource = Repeats(wanted.prompt_lookup_min, wanted.prompt_lookup_max)
    if wanted.model:
        source = DraftModel(executor.limits, executor.draft, prefix_caching=config.enable_prefix_caching)
    return Speculation(source, wanted.num_speculative_tokens, executor.limits)
