"""The public face of the engine."""

import contextlib
import dataclasses
import math
import os
import secrets
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from queue import SimpleQueue
from typing import Any, Self

import torch

from .loading import choose_backend, load
from .options import Launch, Sampling, WeightFormat
from .prompts import Prompt, checked_ids, is_chat, prompt_ids
from .request import Event, Request, not_finite_error
from .results import Completion, Piece, join
from .scheduler import Executor, Scheduler, closed_error
from .scores import Scores
from .text import TextStream
from .tokenizer import Tokenizer


class Engine:
    """Generates text from a Hugging Face checkpoint. Make one with `from_pretrained`.

    Any number of threads may call one engine; their sequences share its steps.
    """

    def __init__(self, executor: Executor, tokenizer: Tokenizer | None) -> None:
        self._name, self._device = executor.name, executor.device
        self._model, self._capacity = executor.program.model, executor.capacity
        self._tokenizer = tokenizer
        self._scheduler = Scheduler(executor)
        weakref.finalize(self, self._scheduler.close)

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str] | torch.nn.Module,
        device: str | int | torch.device | None = None,
        max_context: int | None = None,
        kv_tokens: int | None = None,
        launch: Launch | None = None,
        weight_format: WeightFormat = "auto",
    ) -> Self:
        """Loads a hub id, a folder or a transformers model, which is copied and left unchanged.

        device: the current GPU if there is one, else the CPU.
        max_context: the most tokens of one sequence. Default: 4096, or the model's limit if less.
        kv_tokens: the size of the KV pool that all sequences share. Default: 16 whole contexts,
            cut to 2 GiB but never below one context.
        weight_format: how the kernel holds the matrices. "packed" takes about 12 bits a weight and
            gives the bits of "bf16"; "auto" takes the faster.
        """
        backend = choose_backend(device)
        return cls(*load(model, backend, max_context, kv_tokens, launch, weight_format))

    @property
    def executor(self) -> str:
        """What runs the model and where, in words."""
        return self._name

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def max_context(self) -> int:
        return self._capacity.context

    @property
    def kv_tokens(self) -> int:
        return self._capacity.kv_tokens

    def generate(
        self, prompt: Prompt, sampling: Sampling | None = None, **fields: Any
    ) -> Completion:
        """Continues a string, token ids or chat messages. `fields` override those of `sampling`."""
        with contextlib.closing(self.stream(prompt, sampling, **fields)) as pieces:
            return join(list(pieces))

    def generate_batch(
        self, prompts: Iterable[Prompt], sampling: Sampling | Sequence[Sampling] | None = None
    ) -> list[Completion]:
        """Continues each prompt, with one `Sampling` for all or one for each."""
        if isinstance(prompts, str | Mapping):
            raise TypeError("prompts must be a list of prompts; for a single one use generate")
        prompts = list(prompts)
        samplings = sampling if isinstance(sampling, Sequence) else [sampling] * len(prompts)
        if len(samplings) != len(prompts):
            raise ValueError(f"there are {len(prompts)} prompts but {len(samplings)} samplings")
        events: SimpleQueue[Event] = SimpleQueue()
        pieces: dict[Request, list[Piece]] = {}
        for number, (prompt, chosen) in enumerate(zip(prompts, samplings, strict=True)):
            try:
                pieces[self._request(prompt, _merge(chosen, {}), events)] = []
            except (TypeError, ValueError) as error:
                raise type(error)(f"prompt {number}: {error}") from None
        with contextlib.closing(self._run(list(pieces), events)) as arrivals:
            for request, piece in arrivals:
                pieces[request].append(piece)
        return [join(parts) for parts in pieces.values()]

    def stream(
        self, prompt: Prompt, sampling: Sampling | None = None, **fields: Any
    ) -> Generator[Piece, None, None]:
        """Like `generate`, piece by piece. Closing or dropping the iterator stops the work."""
        request = self._request(prompt, _merge(sampling, fields), SimpleQueue())

        def pieces() -> Generator[Piece, None, None]:
            with contextlib.closing(self._run([request], request.events)) as arrivals:
                yield from (piece for _, piece in arrivals)

        return pieces()

    def logits(self, token_ids: Sequence[int]) -> torch.Tensor:
        """The logits after each token: float32 [len, vocabulary], on the engine's device."""
        ids = checked_ids(token_ids, self._model.vocabulary, self.max_context)
        self._check_room(len(ids), f"{len(ids)} tokens")
        shape = len(ids), self._model.vocabulary
        logits = torch.empty(shape, dtype=torch.float32, device=self.device)
        if logits.is_cuda:  # the memory may still be in use on the caller's stream
            torch.cuda.current_stream(self.device).synchronize()
        self._read(Request(tokens=ids, limit=len(ids), events=SimpleQueue(), logits=logits))
        if not logits.amax(1).isfinite().all():
            raise not_finite_error()
        return logits

    def score(self, token_ids: Sequence[int]) -> list[float]:
        """The log-prob of each token after the first, given those before it."""
        ids = checked_ids(token_ids, self._model.vocabulary, self.max_context)
        self._check_room(len(ids), f"{len(ids)} tokens")
        scores = Scores(ids)
        self._read(Request(tokens=ids, limit=len(ids), events=SimpleQueue(), scores=scores))
        if any(map(math.isnan, scores.logprobs)):
            raise not_finite_error()
        return scores.logprobs

    def close(self) -> None:
        """Stops all work and frees the memory. Calls that are under way raise an error."""
        self._scheduler.close()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _request(self, prompt: Prompt, sampling: Sampling, events: SimpleQueue[Event]) -> Request:
        ids = prompt_ids(prompt, self._tokenizer, self._model.vocabulary, self.max_context)
        if len(ids) == self.max_context:
            raise ValueError(
                f"the prompt's {len(ids)} tokens leave no room in max_context={self.max_context}"
            )
        if sampling.stop and self._tokenizer is None:
            raise ValueError("stop strings need a tokenizer, and this model came without one")
        limit = min(len(ids) + sampling.max_tokens, self.max_context)
        self._check_room(limit, f"{len(ids)} prompt tokens and {limit - len(ids)} new ones")
        return Request(
            tokens=ids,
            limit=limit,
            events=events,
            sampling=sampling,
            seed=secrets.randbits(53) if sampling.seed is None else sampling.seed,  # exact in JSON
            end_tokens=frozenset() if sampling.ignore_eos else self._model.end_tokens,
            continues_text=not is_chat(prompt),
        )

    def _read(self, request: Request) -> None:
        """Runs a request that samples nothing."""
        try:
            self._scheduler.submit([request])
            _next_event(request.events)
        finally:
            request.cancelled = True

    def _check_room(self, tokens: int, what: str) -> None:
        if self._scheduler.executor is None:
            raise closed_error()
        if tokens > self.kv_tokens:
            raise ValueError(f"{what} can never fit the pool of kv_tokens={self.kv_tokens}")

    def _text_of(self, request: Request) -> TextStream:
        if self._tokenizer is None:
            return TextStream(lambda _: "", ())
        stop, after = request.sampling.stop, request.tokens if request.continues_text else ()
        return TextStream(self._tokenizer.decode, stop, after, self._tokenizer.hidden_tokens(stop))

    def _run(
        self, requests: list[Request], events: SimpleQueue[Event]
    ) -> Generator[tuple[Request, Piece], None, None]:
        """Text is made here, in the caller's thread, so that it never holds up a step."""
        texts = {request: self._text_of(request) for request in requests}
        try:
            self._scheduler.submit(requests)
            while texts:
                request, token, logprob, reason, _ = _next_event(events)
                if (stream := texts.get(request)) is None:
                    continue  # the executor ran past a stop string
                text = "" if reason == "stop" else stream.push(token)
                if reason:
                    text += stream.flush()
                if stream.stopped:
                    reason, request.cancelled = "stop", True
                if reason:
                    del texts[request]
                piece = Piece(
                    text=text,
                    token_ids=[token],
                    logprobs=[logprob] if request.sampling.logprobs else None,
                    finish_reason=reason,
                    seed=request.seed,
                )
                yield request, piece
        finally:
            for request in requests:
                request.cancelled = True


def _merge(sampling: object, fields: dict[str, Any]) -> Sampling:
    if not isinstance(sampling, Sampling | None):
        raise TypeError(f"sampling must be a rooftop.Sampling, not {sampling!r:.40}")
    return dataclasses.replace(sampling or Sampling(), **fields)


def _next_event(events: SimpleQueue[Event]) -> Event:
    event = events.get()
    if event.error is not None and not event.request.cancelled:
        raise event.error
    return event
