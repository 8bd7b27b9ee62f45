"""From the body of a request to sequences that are ready to run. It needs no event loop."""

import hashlib
import secrets
import time
from dataclasses import dataclass, field, replace
from typing import Any

from ..engine import Sampling
from ..engine.answer import Answer
from ..engine.core import SEED_BITS, Core
from ..engine.text.prompts import checked_ids, is_chat
from . import conversation
from .bodies import ChatBody, CompletionBody, DetokenizeBody, Generating, TokenizeBody
from .choices import ChatChoice, Choice, TextChoice
from .errors import ApiError, bad_field, blaming, unsupported
from .inbox import Inbox
from .logprobs import CompletionLogprobs
from .markup import Splitter, dialect_of
from .settings import INHERITED, MAX_CHOICES, MAX_LOGPROBS, Settings
from .wire import Json

COMPLETION_TOKENS = 16  # OpenAI's default; a chat's answer may fill the context
PASSED_ON = (*INHERITED, "presence_penalty", "frequency_penalty", "stop", "ignore_eos")


@dataclass
class Job:
    body: Generating
    inbox: Inbox
    head: Json  # of the reply, or of each of its chunks
    opening: Json = field(default_factory=dict)  # only the first chunk has these too
    answers: list[Answer] = field(default_factory=list)  # each prompt's n, one prompt after another
    choices: list[Choice] = field(default_factory=list)


def seed_of_choice(seed: int, number: int) -> int:
    """Not seed + number, with which a trainer's seeds 0 and 1 would share all samples but one."""
    if number == 0:
        return seed
    digest = hashlib.sha256(f"{seed}/{number}".encode()).digest()
    return int.from_bytes(digest[:8]) >> (64 - SEED_BITS)


class Intake:
    def __init__(self, core: Core, settings: Settings) -> None:
        if core.tokenizer is None:
            raise ValueError(f"{settings.name} has no tokenizer files, so it cannot be served")
        self._core, self._settings, self.tokenizer = core, settings, core.tokenizer
        self._dialect = dialect_of(self.tokenizer)

    def check_model(self, name: str | None) -> None:
        if name not in (None, self._settings.name):
            message = f"the model {name!r:.120} is not served here; {self._settings.name!r} is"
            raise ApiError(404, message, "model", "model_not_found")

    def chat(self, content: bytes, inbox: Inbox) -> Job:
        body = ChatBody.parse(content)
        job = self._job(body, inbox, "chatcmpl", "chat.completion" + ".chunk" * bool(body.stream))
        if body.offers_tools and self._dialect.calls is None:
            raise unsupported("tools", "tools with this model's chat template")
        if body.top_logprobs and not body.logprobs:
            raise bad_field("top_logprobs", "needs logprobs to be true")
        max_tokens = body.max_completion_tokens or body.max_tokens
        sampling = self._sampling(
            body,
            max_tokens=max_tokens
            or self._settings.default_max_tokens
            or self._core.capacity.context,
            logprobs=bool(body.logprobs),
            top_logprobs=body.top_logprobs or 0,
        )
        chat = conversation.chat_of(body, self.tokenizer)
        tools = {tool["function"]["name"] for tool in body.tools or ()} if body.offers_tools else ()
        with blaming("messages"):
            ids = self.tokenizer.encode_chat(*chat, context=self._core.capacity.context)
            ids, prompt = self._core.ids(ids), self.tokenizer.render(*chat)
            job.answers = self._answers(job, ids, sampling)
        for _ in job.answers:
            splitter = Splitter(self._dialect, prompt, tools)
            parallel = body.parallel_tool_calls is not False
            job.choices.append(ChatChoice(self.tokenizer, splitter, bool(body.stream), parallel))
        if body.return_token_ids:
            job.opening["prompt_token_ids"] = ids
        _check_size(job)
        return job

    def completion(self, content: bytes, inbox: Inbox) -> Job:
        body = CompletionBody.parse(content)
        job = self._job(body, inbox, "cmpl", "text_completion")
        if body.max_tokens == 0 and not body.echo:
            raise bad_field("max_tokens", "must be at least 1, unless echo is true")
        scores, default = body.logprobs is not None, self._settings.default_max_tokens
        sampling = self._sampling(
            body,
            max_tokens=(default or COMPLETION_TOKENS)
            if body.max_tokens is None
            else body.max_tokens,
            logprobs=scores,
            top_logprobs=body.logprobs or 0,
            prompt_logprobs=bool(body.echo) and (scores or body.max_tokens == 0),
        )
        for path, prompt in _prompts(body).items():
            with blaming(path):
                ids = self._core.ids(prompt)
                answers = self._answers(job, ids, sampling)
            echoed = ""
            if body.echo:
                is_text = isinstance(prompt, str)
                echoed = prompt if is_text else self.tokenizer.decode(ids, special_tokens=True)
            job.answers += answers
            for _ in answers:
                logprobs = CompletionLogprobs(self.tokenizer, ids, echoed) if scores else None
                job.choices.append(
                    TextChoice(echoed, logprobs, ids if body.return_token_ids else None)
                )
        _check_size(job)
        return job

    def tokenize(self, content: bytes) -> Json:
        body = TokenizeBody.parse(content)
        ids = self.tokenizer.encode(body.prompt, body.add_special_tokens)
        return {"tokens": ids, "count": len(ids), "max_model_len": self._core.capacity.context}

    def detokenize(self, content: bytes) -> Json:
        ids = DetokenizeBody.parse(content).tokens
        with blaming("tokens"):
            ids = ids and checked_ids(ids, self._core.model.vocabulary, len(ids))
        return {"prompt": self.tokenizer.decode(ids, special_tokens=True)}

    def _job(self, body: Generating, inbox: Inbox, prefix: str, kind: str) -> Job:
        self.check_model(body.model)
        body.refuse_unsupported()
        head = {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind}
        return Job(body, inbox, head | {"created": int(time.time()), "model": self._settings.name})

    def _sampling(self, body: Generating, **fields: Any) -> Sampling:
        fields |= {name: value for name in PASSED_ON if (value := getattr(body, name)) is not None}
        if body.top_k == -1:  # vLLM's clients mean all
            fields["top_k"] = 0
        fields["seed"] = secrets.randbits(SEED_BITS) if body.seed is None else body.seed % 2**64
        fields["logit_bias"] = self._biases(body.logit_bias or {})
        try:
            return replace(self._settings.defaults, **fields)
        except (TypeError, ValueError) as error:  # each begins with its field's name
            raise bad_field(str(error).split()[0], error) from None

    def _biases(self, biases: dict[str, Any]) -> dict[int, Any]:
        size = self._core.model.vocabulary
        for key in biases:
            if not (key.isdecimal() and len(key) < 10 and int(key) < size):
                raise bad_field("logit_bias", f"{key!r:.40} is not a token id from 0 to {size - 1}")
        return {int(key): bias for key, bias in biases.items()}

    def _answers(self, job: Job, ids: list[int], sampling: Sampling) -> list[Answer]:
        """An answer that would outgrow the pool ends there, as it does at the context's end."""
        assert sampling.seed is not None
        max_tokens = min(sampling.max_tokens, max(1, self._core.capacity.kv_tokens - len(ids)))
        chats, answers = isinstance(job.body, ChatBody), []
        for number in range(job.body.n or 1):
            own = replace(
                sampling, max_tokens=max_tokens, seed=seed_of_choice(sampling.seed, number)
            )
            answers.append(self._core.answer(ids, own, job.inbox, chats))
        return answers


def _check_size(job: Job) -> None:
    requests = [answer.request for answer in job.answers]
    sampling = requests[0].sampling
    tokens = sum(
        r.max_length - (0 if sampling.prompt_logprobs else r.prompt_length) for r in requests
    )
    if sampling.logprobs and (count := tokens * (1 + sampling.top_logprobs)) > MAX_LOGPROBS:
        problem = f"the reply could hold {count}, and the limit is {MAX_LOGPROBS}; lower max_tokens"
        raise bad_field("logprobs", problem)


def _prompts(body: CompletionBody) -> dict[str, Any]:
    """By their paths in the body."""
    prompts = {"prompt": body.prompt}
    if isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list):
        if len(body.prompt) * (body.n or 1) > MAX_CHOICES:
            raise bad_field("prompt", f"the prompts times n must be at most {MAX_CHOICES}")
        prompts = {f"prompt[{number}]": each for number, each in enumerate(body.prompt)}
    for path, prompt in prompts.items():
        if not isinstance(prompt, str | list) or is_chat(prompt):
            raise bad_field(path, "must be a string or a list of token ids")
    return prompts
