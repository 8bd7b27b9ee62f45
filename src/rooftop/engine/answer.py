"""A request's events as pieces of text, for whoever listens to it."""

import math
from collections.abc import Iterable

from .results import Piece
from .scheduler.request import Event, Request, not_finite_error
from .text.detokenizer import TextStream


class Answer:
    def __init__(self, request: Request, text: TextStream) -> None:
        self.request, self._text = request, text
        self._unreported = request.scores

    def read(self, events: Iterable[Event]) -> Piece:
        """One piece for all of `events`, up to the end of the answer. Raises a request's error."""
        request, text, tokens, reason = self.request, "", [], None
        for event in events:
            if event.error is not None:
                raise event.error
            reason = event.finish_reason
            if event.token >= 0:
                tokens.append(event)
                if reason != "stop":
                    text += self._text.push(event.token)
            if reason:
                text += self._text.flush()
            if self._text.stopped:
                reason, request.cancelled = "stop", True
            if reason:
                break

        sampling, scores, self._unreported = request.sampling, self._unreported, None
        if scores and any(map(math.isnan, scores.logprobs)):
            raise not_finite_error()
        return Piece(
            text=text,
            token_ids=[event.token for event in tokens],
            logprobs=[event.logprob for event in tokens] if sampling.logprobs else None,
            top_logprobs=[e.top_logprobs or {} for e in tokens] if sampling.top_logprobs else None,
            prompt_logprobs=scores.logprobs if scores else None,
            prompt_top_logprobs=scores.top_logprobs if scores and scores.top_count else None,
            finish_reason=reason,
            seed=request.seed,
            cached_tokens=request.cached_tokens or 0,
        )
