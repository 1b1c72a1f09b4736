"""From an engine's options to a model that is ready to run."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from engine.checkpoints.files import ModelFiles
from engine.checkpoints.quantisation import choose_quantisation
from engine.checkpoints.tensors import open_checkpoint
from engine.common import logs
from engine.config import EngineConfig
from engine.distributed.sharding import check_ranks
from engine.errors import RequestError, loading
from engine.executor import launch
from engine.executor.base import Executor
from engine.loop.adapters import AdapterStore, base_of
from engine.loop.drafts import with_draft_folder
from engine.loop.generation_config import GenerationConfig, read_generation_config
from engine.models.settings import read_settings, read_whole_config
from engine.scheduling.adapters import Adapter
from engine.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class LoadedModel:
    config: EngineConfig
    """With the device settled."""
    executor: Executor
    tokenizer: Tokenizer | None
    generation: GenerationConfig
    adapters: AdapterStore
    own_adapter: Adapter | None
    """The one that was given as the model."""
    folder: Path
    tokenizer_folder: Path

    def need_tokenizer(self, subject: str = "This", parameter: str | None = None) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(f"{subject} needs the tokenizer. Use token ids, or drop skip_tokenizer_init.", parameter)
        return self.tokenizer


def load_model(config: EngineConfig) -> LoadedModel:
    logs.configure()
    config = replace(config, device=launch.resolve_device(config.device))
    hub = partial(ModelFiles, cache=config.download_dir, token=config.hf_token)
    other_tokenizer = None if config.tokenizer == config.model else config.tokenizer
    with_tokenizer = not (config.skip_tokenizer_init or other_tokenizer)
    given = files = hub(config.model, config.revision, tokenizer=with_tokenizer)
    if given.is_adapter:
        files, config = base_of(given, config, hub, tokenizer=with_tokenizer)
    config.refuse_idle_lora_options()
    with loading(config.model), ExitStack() as on_failure:
        settings = read_settings(files.folder, warn=True, overrides=config.hf_overrides, model_impl=config.model_impl)
        # Refused here, before the weights are downloaded and the ranks started.
        context = settings.context_length(config.max_model_len)
        settings.dtype(config.dtype, config.device)
        settings.keeps_invariance(config.batch_invariant, config.device)
        choose_quantisation(settings.text, config.quantization, config.kv_cache_dtype)
        check_ranks(settings.text.num_attention_heads, config.tensor_parallel_size)
        words = hub(other_tokenizer) if other_tokenizer else given if given.has_tokenizer else files
        tokenizer = None
        if not config.skip_tokenizer_init:
            whole = None if other_tokenizer else read_whole_config(files.folder, files.repository, config.hf_overrides)
            tokenizer = Tokenizer(words.folder, whole, context)
        tokenizer_end = tokenizer.wrapped.eos_token_id if tokenizer else None
        generation = read_generation_config(
            files.folder, settings.text, tokenizer_end, text=bool(tokenizer), source=config.generation_config
        )
        for_ranks = with_draft_folder(config, hub, settings.text.vocab_size, tokenizer)
        if config.load_format != "dummy":
            if settings.family.reads_tokenizer(settings.text):
                files.fetch_tokenizer()
            files.fetch_weights()
        executor = launch.start(for_ranks, files.folder)
        on_failure.callback(executor.close)
        base = partial(open_checkpoint, config, settings.text, files.folder)
        adapters = AdapterStore(config, executor.limits.adapters, hub, base)
        own_adapter = adapters.read_folder(given.folder) if given.is_adapter else None
        on_failure.pop_all()
    return LoadedModel(config, executor, tokenizer, generation, adapters, own_adapter, files.folder, words.folder)
