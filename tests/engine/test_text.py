import functools

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from rooftop.engine.text.detokenizer import LONGEST_WINDOW, TextStream
from rooftop.engine.text.prompts import prompt_ids
from rooftop.engine.text.tokenizer import Tokenizer

from ..checkpoints import VOCABULARY, byte_tokenizer

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "日本語?"}]
TEXTS = st.text(st.sampled_from("the fox  \nï☕日😀\ufffd"), max_size=30)


@functools.cache
def tokenizer_of(kind):
    if kind == "byte-level":
        return Tokenizer(byte_tokenizer())
    # Like Llama 2's: a token's leading space shows only after another token.
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁thefox", "▁t", "▁f", "he"]
    merges = [("▁", "t"), ("▁", "f"), ("h", "e")]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    return Tokenizer(transformers.LlamaTokenizer(vocab=vocabulary, merges=merges))


def streamed(tokenizer, ids, stop=()):
    stream, pieces = TextStream(tokenizer.decode, stop), []
    for token in ids:
        pieces.append(stream.push(token))
        if stream.stopped:
            break
    return [*pieces, stream.flush()]


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
@given(text=TEXTS)
def test_pieces_join_to_the_whole_text(kind, text):
    tokenizer = tokenizer_of(kind)
    ids = tokenizer.encode(text)
    assert "".join(streamed(tokenizer, ids)) == tokenizer.decode(ids)


@given(ids=st.lists(st.integers(0, VOCABULARY - 1), max_size=30))
def test_any_ids_join_too_even_those_that_the_tokenizer_lacks(ids):
    tokenizer = tokenizer_of("byte-level")
    assert "".join(streamed(tokenizer, ids)) == tokenizer.decode(ids)


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
@given(data=st.data(), size=st.integers(2, 90), stop=st.sampled_from([(), ["x"]]))
def test_the_text_does_not_depend_on_how_many_tokens_come_at_once(kind, data, size, stop):
    tokenizer = tokenizer_of(kind)
    strays = st.lists(st.integers(0, 270), max_size=3) | st.just([1] * LONGEST_WINDOW)
    parts = data.draw(st.lists(TEXTS.map(tokenizer.encode) | strays, max_size=8))
    ids = [token for part in parts for token in part]
    stream, pieces = TextStream(tokenizer.decode, stop), streamed(tokenizer, ids, stop)
    for at in range(0, len(pieces) - 1, size):
        expected = pieces[:-1][at : at + size]
        assert stream.extend(ids[at : at + size]) == ("".join(expected), len(expected))
    assert stream.flush() == pieces[-1]


def test_plain_text_is_decoded_many_tokens_at_a_time():
    tokenizer, calls = tokenizer_of("byte-level"), []
    ids = tokenizer.encode(text := "the quick fox " * 50)
    stream = TextStream(lambda ids: calls.append(ids) or tokenizer.decode(ids), ())
    assert stream.extend(ids) == (text, len(ids))
    assert len(calls) < len(ids) / 8


def test_an_incomplete_character_is_held_back_and_flushed():
    tokenizer = tokenizer_of("byte-level")
    ids = tokenizer.encode("😀", special_tokens=False)
    assert streamed(tokenizer, ids) == ["", "", "", "😀", ""]
    assert streamed(tokenizer, ids[:2]) == ["", "", "\ufffd"]


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
@given(text=TEXTS, start=st.integers(0, 20), length=st.integers(1, 5))
def test_text_ends_before_the_first_stop_string(kind, text, start, length):
    tokenizer = tokenizer_of(kind)
    ids = tokenizer.encode(text)
    whole = tokenizer.decode(ids)
    stop = whole[start : start + length] or "absent"
    assert "".join(streamed(tokenizer, ids, ["never", stop])) == whole.partition(stop)[0]


def test_only_what_could_become_a_stop_string_is_held_back():
    words = ["a <", "b <e", "n", "x <en", "d> c"]
    stream = TextStream(lambda ids: "".join(words[i] for i in ids), ["<end>"])
    assert [stream.push(i) for i in range(5)] == ["a ", "<b ", "", "<enx ", ""]
    assert (stream.stopped, stream.flush()) == (True, "")


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
@given(text=TEXTS.filter(lambda text: "\ufffd" not in text))
def test_a_continuation_keeps_its_first_space(kind, text):
    tokenizer = tokenizer_of(kind)
    prompt, whole = tokenizer.encode(f"{text}x"), tokenizer.encode(f"{text}x the fox")
    stream = TextStream(tokenizer.decode, (), prompt)
    assert "".join(map(stream.push, whole[len(prompt) :])) == " the fox"


def test_a_special_token_can_be_a_stop_string():
    tokenizer, stop = tokenizer_of("byte-level"), ["</s>", "fox!", "x"]
    assert tokenizer.hidden_tokens(stop) == {1}
    stream = TextStream(tokenizer.decode, stop[:2], (), {1: "</s>"})
    assert "".join(map(stream.push, tokenizer.encode("a fox</s>"))) == "a fox"
    assert stream.stopped


def test_a_run_of_tokens_without_text_costs_no_more_as_it_grows():
    tokenizer, widths = tokenizer_of("byte-level"), []
    stray = tokenizer.encode("😀", special_tokens=False)[1]
    ids = [0] * 200 + [stray] * 200 + tokenizer.encode("😀 fox")
    stream = TextStream(lambda ids: widths.append(len(ids)) or tokenizer.decode(ids), ())
    assert "".join([*map(stream.push, ids), stream.flush()]) == tokenizer.decode(ids)
    assert max(widths) == LONGEST_WINDOW + 1


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
@given(text=TEXTS)
def test_the_bytes_of_tokens_spell_their_text(kind, text):
    tokenizer = tokenizer_of(kind)
    spelt = b"".join(map(tokenizer.token_bytes, tokenizer.encode(f"x{text}", False)))
    assert spelt.decode().removeprefix(" ") == f"x{text}"


def ids_of(prompt):
    return prompt_ids(prompt, tokenizer_of("byte-level"), VOCABULARY, 100)


def test_each_kind_of_prompt_has_the_ids_of_the_reference():
    reference = byte_tokenizer()
    chat = reference.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    assert ids_of(CHAT) == chat
    assert chat.count(0) == 1
    parts = [{"type": "text", "text": "日本"}, {"type": "text", "text": "語?"}]
    assert ids_of([CHAT[0], {"role": "user", "content": parts}]) == chat
    assert ids_of("the fox") == reference("the fox").input_ids
    assert ids_of((7, 0, 0, 330)) == [7, 0, 0, 330]


@pytest.mark.parametrize(
    ("prompt", "error", "named"),
    [
        ([], ValueError, "empty"),
        ([5, -1], ValueError, "id at position 1 must be from 0 to 330, not -1"),
        ([331], ValueError, "not 331"),
        ([1.0], TypeError, "must be an integer"),
        ([True], TypeError, "must be an integer"),
        ([[1, 2]], TypeError, "must be an integer"),
        (b"bytes", TypeError, "list of token ids"),
        (None, TypeError, "list of token ids"),
        ("a\ud800", ValueError, "not valid Unicode"),
        pytest.param("a" * 10**6, ValueError, "1000000 characters cannot fit", id="huge"),
        ([{"role": "user"}], ValueError, "content of message 0"),
        ([CHAT[0], "hello"], ValueError, "message 1"),
        ([{"role": "user", "content": [{"type": "image"}]}], ValueError, "must be text"),
    ],
)
def test_a_bad_prompt_is_explained(prompt, error, named):
    with pytest.raises(error, match=named):
        ids_of(prompt)
