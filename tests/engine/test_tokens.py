"""The tokenizer, the end tokens and the generation settings that a checkpoint means."""

import base64
import io
import json

import pytest
import sentencepiece
import torch
import transformers

from rooftop import Engine
from rooftop.engine.checkpoint import open_checkpoint

from ..checkpoints import byte_tokenizer
from .test_checkpoint import edit_json

TEXT = "the quick fox,  naïve ☕"


def stops_at(model, token):
    with Engine.from_pretrained(model, "cpu") as engine:
        return engine.generate([5], max_tokens=2, logit_bias={token: 100}).finish_reason == "stop"


def without_key(path, key):
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != key}))


def remove_tokenizer(folder):
    for path in (*folder.glob("tokenizer*"), folder / "chat_template.jinja"):
        path.unlink()


def assert_has_the_ids_of_transformers(name):
    with Engine.from_pretrained(name, "cpu") as engine:
        assert engine.tokenizer is not None
        ids = engine.tokenizer.encode(TEXT)
        assert ids == transformers.AutoTokenizer.from_pretrained(name).encode(TEXT)
        assert engine.tokenizer.decode(ids) == TEXT


def test_the_tokenizers_end_token_ends_an_answer_too(folder):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
    tokenizer.save_pretrained(folder)
    assert stops_at(folder, tokenizer.eos_token_id)
    assert stops_at(folder, 1)
    assert not stops_at(folder, 2)


def test_a_familys_end_token_counts_only_if_no_file_names_one(folder):
    without_key(folder / "config.json", "eos_token_id")
    edit_json(folder / "generation_config.json", eos_token_id=9)
    for model in (folder, transformers.AutoModelForCausalLM.from_pretrained(folder)):
        assert stops_at(model, 9)
        assert not stops_at(model, 2)
    (folder / "generation_config.json").unlink()
    assert not stops_at(folder, 2)  # the tokenizer names one
    remove_tokenizer(folder)
    assert stops_at(folder, 2)


def test_suppressed_tokens_are_those_that_transformers_never_samples(folder):
    settings = {"suppress_tokens": [7, 9.0], "bad_words_ids": [[11], [1], [12, 13]]}
    edit_json(folder / "generation_config.json", **settings | {"suppress_tokens": [7, 9]})
    judge = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(
        torch.tensor([[5]]), max_new_tokens=1, output_scores=True, return_dict_in_generate=True
    )
    edit_json(folder / "generation_config.json", **settings)
    never = set(judge.scores[0][0].isinf().nonzero().flatten().tolist())
    assert open_checkpoint(folder).model.suppressed_tokens == never == {7, 9, 11}


def test_a_suppressed_token_is_never_sampled(folder):
    edit_json(folder / "generation_config.json", suppress_tokens=[7])
    with Engine.from_pretrained(folder, "cpu") as engine:
        assert engine.generate([5], max_tokens=2, logit_bias={7: 100, 8: 50}).token_ids == [8, 8]


@pytest.mark.parametrize(
    "setting",
    [
        {"no_repeat_ngram_size": 3},
        {"bad_words_ids": [[5, 6]]},
        {"begin_suppress_tokens": [5]},
        {"forced_bos_token_id": 0},
        {"num_beams": 4},
        {"stop_strings": ["\n"]},
        {"sequence_bias": [[[5], 2.0]]},
        {"min_new_tokens": 3},
        {"max_length": 100},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_that_is_not_applied_is_named(folder, setting, caplog):
    idle = {"num_beams": 1, "typical_p": 1.0, "min_length": 0, "max_length": 20, "top_h": None}
    edit_json(folder / "generation_config.json", **idle | setting)
    Engine.from_pretrained(folder, "cpu").close()
    assert f"The generation config sets {next(iter(setting))}" in caplog.text
    assert not any(key in caplog.text for key in idle.keys() - setting.keys())


def test_generation_settings_come_from_the_config_only_without_their_own_file(folder):
    edit_json(folder / "config.json", temperature=0.5, top_k=12.0, suppress_tokens=[7])
    assert "temperature" not in open_checkpoint(folder).generation_config
    (folder / "generation_config.json").unlink()
    with Engine.from_pretrained(folder, "cpu") as engine:
        settings = engine.generation_config
    assert (settings["temperature"], repr(settings["top_k"])) == (0.5, "12")
    assert "hidden_size" not in settings
    assert open_checkpoint(folder).model.suppressed_tokens == {7}


def test_a_tokenizer_that_transformers_repairs_by_its_hub_id(hub, folder):
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    hub.publish(name := "deepseek-ai/DeepSeek-R1-Distill-Llama-8B", folder)
    assert_has_the_ids_of_transformers(name)


def test_only_a_sentencepiece_model(hub, folder):
    remove_tokenizer(folder)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the quick brown fox jumps over the lazy dog"]),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    hub.publish("lab/model", folder)
    assert_has_the_ids_of_transformers("lab/model")
    (folder / "tokenizer.model").write_bytes(b"cut")
    with pytest.raises(ValueError, match=r"tokenizer\.model does not load"):
        Engine.from_pretrained(folder, "cpu")


def test_only_a_tekken_file(hub, folder):
    remove_tokenizer(folder)
    pieces = [*(bytes([byte]) for byte in range(256)), b"th", b"the"]
    tekken = {
        "config": {"pattern": r" ?\S+|\s+", "default_vocab_size": 261, "version": "v7"}
        | {"default_num_special_tokens": 3},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode()}
            for rank, piece in enumerate(pieces)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": spelling, "is_control": True}
            for rank, spelling in enumerate(["<unk>", "<s>", "</s>"])
        ],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    edit_json(folder / "config.json", model_type="mistral")
    hub.publish("lab/model", folder)
    assert_has_the_ids_of_transformers("lab/model")
    hub.go_offline()
    assert open_checkpoint("lab/model").tokenizer.encode("the", False) == [260]


def test_a_template_for_tools_is_chosen_as_transformers_chooses_it(hub, folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(
        "{{ tools | tojson }}{{ messages[0].content }}"
    )
    hub.publish("lab/model", folder)
    judge = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "the fox"}]
    with Engine.from_pretrained("lab/model", "cpu") as engine:
        for tools in (None, [{"type": "function", "function": {"name": "look"}}]):
            ids = judge.apply_chat_template(chat, tools, add_generation_prompt=True).input_ids
            assert engine.tokenizer.encode_chat(chat, tools or []) == ids


def test_a_given_template_must_show_a_question(folder):
    for template, named in (("chatml", "would leave the text"), ("{% if %}", "Expected an")):
        with pytest.raises(ValueError, match=f"given chat template .*{named}"):
            Engine.from_pretrained(folder, "cpu", chat_template=template)


def test_a_tokenizer_in_python_is_refused(folder):
    with pytest.raises(ValueError, match="ByT5Tokenizer is not supported"):
        Engine.from_pretrained(folder, "cpu", tokenizer=transformers.ByT5Tokenizer())


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "phi3", "gemma3_text", "olmoe"])
@pytest.mark.parametrize("stated", [None, "PreTrainedTokenizerFast", "LlamaTokenizerFast"])
def test_the_tokenizers_class_is_the_one_that_transformers_chooses(folder, family, stated):
    (folder / "config.json").write_text(json.dumps({"model_type": family}))
    edit_json(folder / "tokenizer_config.json", tokenizer_class=stated)
    ours = open_checkpoint(folder).tokenizer._backend
    assert type(ours) is type(transformers.AutoTokenizer.from_pretrained(folder))
