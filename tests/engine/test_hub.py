"""Revisions, tokens and caches, against a hub on loopback."""

import pytest
import transformers

from rooftop import Engine

from ..checkpoints import CASES, byte_tokenizer, model_of, random_model
from .test_checkpoint import edit_json

NAME = "lab/model"
CHAT = [{"role": "user", "content": "the fox"}]
NEW_TEMPLATE = "new: {{ messages[0].content }}"


def opened(model=NAME, **options):
    """The commit, the template and some logits."""
    with Engine.from_pretrained(model, "cpu", **options) as engine:
        template = engine.tokenizer and engine.tokenizer.template
        return engine.revision, template, engine.logits([3, 4]).tolist()


@pytest.fixture
def two_commits(hub, folder):
    """What `opened` should give at the tag v1, and at main."""
    old = hub.publish(NAME, folder, "v1"), *opened(folder)[1:]
    random_model(CASES["llama3"], seed=1).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(NEW_TEMPLATE)
    return old, (hub.publish(NAME, folder), *opened(folder)[1:])


def test_a_revision_chooses_weights_and_template(two_commits, folder):
    old, new = two_commits
    assert opened(revision="v1") == opened(revision=old[0]) == old
    assert opened() == new
    with pytest.raises(OSError, match="v9"):
        opened(revision="v9")
    with pytest.raises(ValueError, match="revision='v1' needs a hub id"):
        opened(folder, revision="v1")


def test_a_loaded_model_gets_the_tokenizer_of_its_own_revision(two_commits):
    old, new = two_commits
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, revision="v1")
    assert opened(model) == old
    assert opened() == new  # so now the weights of both commits are cached
    model.config._commit_hash = None  # which only some versions of transformers note
    with pytest.raises(ValueError, match="pass revision= or tokenizer="):
        opened(model)
    assert opened(model, revision="v1") == old


def test_a_loaded_model_of_an_unknown_commit_does_not_claim_mains(two_commits, caplog):
    model = random_model(CASES["llama3"])
    model.name_or_path = NAME
    assert opened(model)[:2] == (None, NEW_TEMPLATE)
    assert "the model's commit is unknown" in caplog.text


def test_a_given_tokenizer_stands_in_for_the_models_own(two_commits):
    old, _ = two_commits
    assert opened(revision="v1", tokenizer=NAME) == old
    assert opened(model_of("llama3"), tokenizer=NAME)[1] == NEW_TEMPLATE
    given = byte_tokenizer()
    with Engine.from_pretrained(NAME, "cpu", tokenizer=given) as engine:
        expected = given.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
        given("the fox", truncation=True, max_length=2)
        assert engine.tokenizer.encode_chat(CHAT) == expected
    with pytest.raises(TypeError, match="tokenizer must be"):
        opened(tokenizer=3)


def test_a_token_opens_a_private_repository(hub, folder):
    commit, hub.tokens[NAME] = hub.publish(NAME, folder), "sesame"
    with pytest.raises(OSError, match="401"):
        opened()
    assert opened(token="sesame")[0] == commit


def test_only_the_files_in_use_are_downloaded_and_weights_last(hub, tmp_path):
    model_of("llama3").save_pretrained(folder := tmp_path / "model", max_shard_size="600KB")
    used = {path.name for path in folder.iterdir()}
    for name in ("consolidated.safetensors", "pytorch_model.bin", "modeling.py"):
        (folder / name).write_text("unused")
    hub.publish(NAME, folder)
    edit_json(folder / "config.json", hidden_act="relu")
    hub.publish("lab/refused", folder)
    with pytest.raises(ValueError, match="hidden_act"):
        opened("lab/refused")
    assert {name.rpartition(".")[2] for name in hub.downloads} == {"json"}
    assert opened()[2] == opened(model_of("llama3"))[2]
    assert set(hub.downloads) == used


def test_a_cached_model_follows_its_branch_and_then_loads_offline(hub, folder):
    hub.publish(NAME, folder)
    opened()
    (folder / "chat_template.jinja").write_text(NEW_TEMPLATE)
    expected = hub.publish(NAME, folder), *opened(folder)[1:]
    assert opened() == expected
    hub.go_down()
    assert opened() == expected


@pytest.mark.parametrize("has_listing", [True, False])
@pytest.mark.parametrize(
    "name", ["generation_config.json", "chat_template.jinja", "tokenizer.json"]
)
def test_a_partial_cache_is_an_error_while_the_hub_is_down(hub, folder, name, has_listing):
    commit = hub.publish(NAME, folder)
    expected = opened()
    hub.go_down()
    if not has_listing:
        hub.forget_listings()
    assert opened() == expected
    (hub.snapshot(NAME, commit) / name).unlink()
    with pytest.raises(OSError, match=name):
        opened()


def test_a_cache_that_transformers_filled_loads_offline(hub, folder):
    (folder / "chat_template.jinja").unlink()
    commit = hub.publish(NAME, folder)
    transformers.AutoModelForCausalLM.from_pretrained(NAME)
    transformers.AutoTokenizer.from_pretrained(NAME)
    hub.go_offline()
    assert opened() == (commit, *opened(folder)[1:])


def test_a_loaded_model_whose_origin_is_gone_takes_ids_and_says_so(hub, caplog):
    model = random_model(CASES["llama"])
    model.name_or_path = "lab/gone"
    assert opened(model)[:2] == (None, None)
    assert "has no tokenizer, and takes only token ids" in caplog.text
