"""What `Engine` and the server share: a scheduler, and the checks that guard it."""

import secrets
from collections.abc import Sequence

from .answer import Answer
from .options import Sampling
from .scheduler.request import Listener, Request
from .scheduler.worker import Executor, Worker, closed_error
from .scores import Scores
from .text.detokenizer import TextStream
from .text.prompts import Prompt, checked_ids, prompt_ids
from .text.tokenizer import Tokenizer

SEED_BITS = 53  # of a seed that we choose, so that it is exact in any reader of JSON


class Core:
    def __init__(self, executor: Executor, tokenizer: Tokenizer | None, prefix_cache: bool) -> None:
        self.program, self.model = executor.program, executor.program.model
        self.capacity, self.tokenizer = executor.capacity, tokenizer
        self.worker = Worker(executor, prefix_cache)

    def ids(self, prompt: Prompt) -> list[int]:
        return prompt_ids(prompt, self.tokenizer, self.model.vocabulary, self.capacity.context)

    def ids_to_read(self, token_ids: Sequence[int]) -> list[int]:
        """For a request that samples nothing."""
        ids = checked_ids(token_ids, self.model.vocabulary, self.capacity.context)
        self._check_room(len(ids), f"{len(ids)} tokens")
        return ids

    def answer(self, ids: list[int], sampling: Sampling, events: Listener, is_chat: bool) -> Answer:
        """A request for checked ids, ready to submit, and the reader of its events."""
        context, vocabulary = self.capacity.context, self.model.vocabulary
        if len(ids) == context and sampling.max_tokens:
            raise ValueError(
                f"the prompt's {len(ids)} tokens leave no room in max_context={context}"
            )
        if (token := max(sampling.logit_bias, default=0)) >= vocabulary:
            raise ValueError(f"logit_bias key must be from 0 to {vocabulary - 1}, not {token}")
        limit = min(len(ids) + sampling.max_tokens, context)
        self._check_room(limit, f"{len(ids)} prompt tokens and {limit - len(ids)} new ones")
        request = Request(
            tokens=list(ids),
            limit=limit,
            events=events,
            sampling=sampling,
            seed=secrets.randbits(SEED_BITS) if sampling.seed is None else sampling.seed,
            end_tokens=frozenset() if sampling.ignore_eos else self.model.end_tokens,
            scores=Scores(ids, top_count=sampling.top_logprobs)
            if sampling.prompt_logprobs
            else None,
        )
        return Answer(request, self._text_stream(sampling.stop, () if is_chat else ids))

    def _text_stream(self, stop: Sequence[str], after: Sequence[int]) -> TextStream:
        if self.tokenizer is not None:
            return TextStream(
                self.tokenizer.decode, stop, after, self.tokenizer.hidden_tokens(stop)
            )
        if stop:
            raise ValueError("stop strings need a tokenizer, and this model came without one")
        return TextStream(lambda _: "", ())

    def _check_room(self, tokens: int, what: str) -> None:
        if self.worker.executor is None:
            raise closed_error()
        if tokens > (pool := self.capacity.kv_tokens):
            raise ValueError(f"{what} can never fit the pool of kv_tokens={pool}")
