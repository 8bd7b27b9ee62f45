"""POST /v1/completions."""

from typing import Annotated, Any

from pydantic import Field

from ...engine.text.grammars import plain_grammar
from ...engine.text.replies import ReplyEvent, Text
from ..errors import BadField, blaming
from ..jobs import Job, ServedModel
from ..protocol.forms import constraints_in
from ..protocol.refused import IN_COMPLETIONS, refuse
from ..settings import MAX_CHOICES
from ..wire import Json, Whole, whole
from .common import ChoicesWriter, Generating, TopCount, reply_head
from .logprobs import CompletionLogprobs

DEFAULT_MAX_TOKENS = 16  # OpenAI's


class CompletionBody(Generating):
    prompt: Any
    max_tokens: Annotated[Whole, Field(ge=0)] | None = None
    logprobs: TopCount | None = None
    echo: bool | None = None


def read_completion(model: ServedModel, content: bytes) -> Job:
    body = CompletionBody.parse(content)
    model.check_name(body.model)
    refuse(body.model_extra, IN_COMPLETIONS)
    with blaming("prompt"):
        grammar = plain_grammar(constraints_in(body.model_extra))
    max_tokens, n = body.max_completion_tokens or body.max_tokens, body.n or 1
    if max_tokens is None and "max_tokens" in body.model_fields_set:  # null, as vLLM reads it
        max_tokens = model.engine.max_context
    elif max_tokens is None:
        max_tokens = model.default_max_tokens or DEFAULT_MAX_TOKENS
    if max_tokens == 0 and not body.echo:
        raise BadField("max_tokens", "must be at least 1, unless echo is true")
    scores = body.logprobs is not None
    sampling = body.sampling(
        model,
        prompt_logprobs=body.echo and (scores or max_tokens == 0),
        max_tokens=max_tokens,
        grammar=grammar,
        logprobs=scores or None,
        top_logprobs=body.logprobs,
    )
    prompts, samplings, choices = [], [], []
    for path, prompt in _prompts(body).items():
        with blaming(path):
            prompts.append(ids := _ids(model, prompt, body.add_special_tokens is not False))
            samplings += model.choices(ids, sampling, n)
        echoed = ""
        if body.echo:
            echoed = prompt if isinstance(prompt, str) else model.tokenizer.decode(ids, True)
        choices += [TextChoice(model, body, ids, echoed) for _ in range(n)]
    writer = ChoicesWriter(body, reply_head(model, "cmpl", "text_completion"), choices)
    return Job(prompts=prompts, n=n, samplings=samplings, writer=writer)


def _prompts(body: CompletionBody) -> dict[str, Any]:
    """Lists the prompts by their paths in the body."""
    prompt = body.prompt
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
        return {"prompt": prompt}
    if len(prompt) * (body.n or 1) > MAX_CHOICES:
        raise BadField("prompt", f"the prompts times n must be at most {MAX_CHOICES}")
    return {f"prompt[{number}]": each for number, each in enumerate(prompt)}


def _ids(model: ServedModel, prompt: object, add_special_tokens: bool) -> list[int]:
    if isinstance(prompt, str):
        ids = model.tokenizer.encode(prompt, add_special_tokens, model.engine.max_context)
        return model.engine.encode(ids)
    if not isinstance(prompt, list) or (prompt and isinstance(prompt[0], dict)):
        raise TypeError("must be a string or a list of token ids")
    return model.engine.encode(list(map(whole, prompt)))


class TextChoice:
    def __init__(
        self, model: ServedModel, body: CompletionBody, prompt: list[int], echoed: str
    ) -> None:
        self._texts = [echoed]
        self._opening = {"prompt_token_ids": prompt} if body.return_token_ids else {}
        self.logprobs = None
        if body.logprobs is not None:
            shows_special = body.skip_special_tokens is False
            self.logprobs = CompletionLogprobs(model.tokenizer, prompt, echoed, shows_special)

    def add(self, events: list[ReplyEvent]) -> None:
        self._texts += (event.text for event in events if isinstance(event, Text))

    def take(self, finish_reason: str | None) -> Json:
        fields = {"text": "".join(self._texts), "finish_reason": finish_reason, **self._opening}
        self._texts, self._opening = [], {}
        return fields
