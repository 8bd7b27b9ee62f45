"""Gets a tokenizer from transformers, and names the file when that fails."""

import json
from typing import Any

from .repository import CONFIG, TOKENIZER_CONFIG, TOKENIZER_FILES, VOCABULARIES, Repository


def has_tokenizer(repository: Repository) -> bool:
    return bool(repository.matching(*VOCABULARIES))


def read_tokenizer(repository: Repository) -> Any:
    import transformers

    config = _identity(repository) if CONFIG in repository.files else None
    try:
        backend = transformers.AutoTokenizer.from_pretrained(
            repository.folder, config=config, trust_remote_code=False, mistral_format=False
        )
    except Exception as error:  # the tokenizers library raises bare Exceptions
        _name_unreadable_file(repository)
        vocabulary = next(file for file in VOCABULARIES if file in repository.files)
        raise ValueError(f"{repository.folder / vocabulary} does not load: {error}") from error
    # transformers would write a template file's BOM into every prompt.
    if isinstance(templates := backend.chat_template, dict):
        backend.chat_template = {n: text.removeprefix("\ufeff") for n, text in templates.items()}
    elif templates:
        backend.chat_template = templates.removeprefix("\ufeff")
    return backend


def _identity(repository: Repository) -> Any:
    """transformers repairs some tokenizers by their hub id, which a snapshot's path would hide."""
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    stated, own = repository.read_json(CONFIG), {}
    if TOKENIZER_CONFIG in repository.files:
        own = repository.read_json(TOKENIZER_CONFIG)
    family = stated.get("model_type")
    # The family's class takes a second or more to import, and counts only as a last resort.
    is_settled = own.get("tokenizer_class") and "auto_map" not in own
    is_known = isinstance(family, str) and family in CONFIG_MAPPING
    config = CONFIG_MAPPING[family]() if is_known and not is_settled else PreTrainedConfig()
    config.model_type, config.name_or_path = family, repository.name
    config.tokenizer_class = stated.get("tokenizer_class")
    return config


def _name_unreadable_file(repository: Repository) -> None:
    """Reads the text files as transformers does, whose errors do not say which one is broken."""
    for file in repository.matching(*TOKENIZER_FILES) + repository.matching(CONFIG):
        path = repository.folder / file
        try:
            if path.suffix != ".model":
                text = path.read_text("utf-8")
            if path.suffix == ".json":
                json.loads(text)
        except (ValueError, RecursionError) as error:
            form = "valid JSON in UTF-8 without a BOM" if path.suffix == ".json" else "UTF-8 text"
            raise ValueError(f"{path} is not {form}, as transformers needs: {error}") from None
