"""Turns the prompts and the options of one call into checked requests."""

import dataclasses
import secrets
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from .capacity import Capacity
from .generation import Answer, Inbox
from .models import Model
from .options import SEED_BITS, Sampling, check_beside_form, seed_of_sample
from .scheduler.request import Request
from .text.answers import ChatOptions, Splitter, chat_of
from .text.chats import ChatPrompt, Chats
from .text.constraints import constraints_of
from .text.detokenizer import TextStream
from .text.grammars import Compiler, Matcher, plain_grammar
from .text.prompts import ContextError, FieldError, Prompt, is_chat, prompt_ids
from .text.tokenizer import Tokenizer

OPTIONS = ChatOptions.__optional_keys__
FIELDS = {field.name for field in dataclasses.fields(Sampling)}


class Frontend:
    """Holds what all calls of one engine need to read and to check their prompts."""

    def __init__(
        self, model: Model, capacity: Capacity, tokenizer: Tokenizer | None, keeps_prefixes: bool
    ) -> None:
        self.model, self.capacity, self.tokenizer = model, capacity, tokenizer
        self.keeps_prefixes, self.compiler = keeps_prefixes, None
        if tokenizer and model.end_tokens:
            self.compiler = Compiler(tokenizer, model.vocabulary, model.end_tokens)

    @cached_property
    def chats(self) -> Chats | None:
        return None if self.tokenizer is None else Chats(self.tokenizer)

    def encode(self, prompt: Prompt) -> list[int]:
        return prompt_ids(prompt, self.tokenizer, self.model.vocabulary, self.capacity.context)

    def check_room(self, tokens: int, what: str) -> None:
        if tokens > (pool := self.capacity.kv_tokens):
            raise ContextError(f"{what} can never fit the pool of kv_tokens={pool}; raise that")


class Submission:
    """Gathers the requests of a call. What several of them share is prepared only once."""

    def __init__(self, frontend: Frontend, keywords: Mapping[str, Any]) -> None:
        """`keywords` are a chat's options, and fields that override those of any `Sampling`."""
        if unknown := keywords.keys() - OPTIONS - FIELDS:
            raise TypeError(f"there is no argument {min(unknown)!r}")
        options: Any = {name: keywords[name] for name in keywords.keys() & OPTIONS}
        self._fields = {name: keywords[name] for name in keywords.keys() & FIELDS}
        self._frontend, self._chat = frontend, chat_of(options)
        self.inbox, self.answers = Inbox(), list[Answer]()
        self._prompt: object = object()  # the latest
        self._ids: list[int] = []
        self._chat_prompt: ChatPrompt | None = None
        self._given: object = object()  # the latest sampling, before the fields
        self._checked: dict[str, object] = {}  # the latest value of each field that lists tokens
        self._spellings: dict[tuple[str, ...], dict[int, str]] = {}
        self._matchers: dict[str, Matcher] = {}  # by grammar, at the start of an answer

    def add(self, prompt: Prompt, given: object, n: int = 1, templated: bool = False) -> None:
        """Adds `n` samples of a prompt."""
        if given is not self._given:
            self._sampling, self._given = self._with_fields(given), given
        if prompt is not self._prompt:
            self._prompt, self._chat_prompt = prompt, (chat := self._as_chat(prompt))
            self._ids = self._frontend.encode(chat.ids if chat else prompt)
        sampling, ids, chat = self._sampling, self._ids, self._chat_prompt
        max_length, end_tokens = self._max_length(ids, sampling), self._end_tokens(sampling)
        matcher, seed, salt = self._matcher(chat, sampling), sampling.seed, sampling.cache_salt
        if has_twins := n > 1 and not self._frontend.keeps_prefixes:
            salt = secrets.token_hex()  # so that nobody else finds their pages
        for number in range(n):
            request = Request(
                tokens=list(ids),
                max_length=max_length,
                events=self.inbox,
                sampling=sampling,
                seed=secrets.randbits(SEED_BITS) if seed is None else seed_of_sample(seed, number),
                end_tokens=end_tokens,
                matcher=matcher and matcher.copy(),
                scores=[] if sampling.prompt_logprobs else None,
                cache_salt=salt,
                has_twins=has_twins,
            )
            text = self._text_stream(sampling, after=() if templated or chat else ids)
            splitter = self._splitter(chat, sampling) if chat else None
            self.answers.append(Answer(len(self.answers), request, text, splitter))

    def _with_fields(self, sampling: object) -> Sampling:
        if not isinstance(sampling, Sampling | None):
            raise TypeError(f"sampling must be a rooftop.Sampling, not {sampling!r:.40}")
        if sampling is None or self._fields:
            sampling = dataclasses.replace(sampling or Sampling(), **self._fields)
        self._check_tokens("logit_bias key", sampling.logit_bias)
        self._check_tokens("each of stop_token_ids", sampling.stop_token_ids)
        self._check_tokens("each of allowed_token_ids", sampling.allowed_token_ids or ())
        return sampling

    def _check_tokens(self, name: str, tokens: Collection[int]) -> None:
        if self._checked.get(name) is not tokens:
            if (token := max(tokens, default=0)) >= (size := self._frontend.model.vocabulary):
                raise ValueError(f"{name} must be from 0 to {size - 1}, not {token}")
            self._checked[name] = tokens

    def _max_length(self, ids: list[int], sampling: Sampling) -> int:
        capacity, most = self._frontend.capacity, sampling.max_tokens
        if len(ids) == capacity.context and most != 0:
            raise ContextError(
                f"the prompt's {len(ids)} tokens leave no room in max_context={capacity.context}"
            )
        if most is None:
            most = max(1, capacity.longest - len(ids))
        limit = min(len(ids) + most, capacity.context)
        what = f"{len(ids)} prompt tokens and {limit - len(ids)} new ones"
        self._frontend.check_room(limit, what)
        return limit

    def _end_tokens(self, sampling: Sampling) -> frozenset[int]:
        model = self._frontend.model
        ends = frozenset() if sampling.ignore_eos else model.end_tokens
        ends = ends.union(sampling.stop_token_ids) if sampling.stop_token_ids else ends
        if allowed := sampling.allowed_token_ids:
            barred = {*model.suppressed_tokens, *(ends if sampling.min_tokens else ())}
            if barred.issuperset(allowed[: len(barred) + 1]):
                problem = "each is suppressed by the model, or ends an answer before min_tokens"
                raise FieldError("allowed_token_ids", problem)
        return ends

    def _as_chat(self, prompt: Any) -> ChatPrompt | None:
        frontend, chat = self._frontend, self._chat
        if is_chat(prompt) and frontend.chats is not None:
            chat = dataclasses.replace(chat, messages=prompt)
            return frontend.chats.prompt(chat, frontend.capacity.context)
        if chat.tools or chat.constraints or chat.variables:
            raise ValueError("tools and chat_template_kwargs need a chat and a tokenizer")
        return None

    def _matcher(self, chat: ChatPrompt | None, sampling: Sampling) -> Matcher | None:
        compiler, write = self._frontend.compiler, chat.grammar if chat else plain_grammar
        if (grammar := write(constraints_of(sampling))) is None:
            return None
        check_beside_form(sampling, grammar.field)
        if compiler is None:
            raise FieldError(grammar.field, "needs a model with a tokenizer and an end token")
        if grammar not in self._matchers:
            self._matchers[grammar] = compiler.compile(grammar)
        return self._matchers[grammar]

    def _splitter(self, chat: ChatPrompt, sampling: Sampling) -> Splitter:
        if (shown := sampling.show_special_tokens) is True or not chat.markers:
            return Splitter(chat, constraints_of(sampling), None)
        marked = dataclasses.replace(sampling, show_special_tokens=(*(shown or ()), *chat.markers))
        return Splitter(chat, constraints_of(sampling), self._text_stream(marked, after=()))

    def _text_stream(self, sampling: Sampling, after: Sequence[int]) -> TextStream:
        tokenizer, shown = self._frontend.tokenizer, sampling.show_special_tokens
        if tokenizer is None:
            if sampling.stop:
                raise ValueError("stop strings need a tokenizer, and this model came without one")
            return TextStream(lambda _: "", ())
        decode = (
            partial(tokenizer.decode, special_tokens=True) if shown is True else tokenizer.decode
        )
        spelt = None if shown is True else self._spelt(tokenizer, (*sampling.stop, *(shown or ())))
        rules = sampling.include_stop, sampling.min_tokens
        return TextStream(decode, sampling.stop, after, spelt, *rules)

    def _spelt(self, tokenizer: Tokenizer, wanted: tuple[str, ...]) -> dict[int, str]:
        if wanted not in self._spellings:
            self._spellings[wanted] = {
                token: tokenizer.decode([token], special_tokens=True)
                for token in tokenizer.hidden_tokens(wanted)
            }
        return self._spellings[wanted]
