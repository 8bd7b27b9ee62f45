"""The public face of the engine."""

import contextlib
import dataclasses
import math
import os
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from queue import SimpleQueue
from types import MappingProxyType
from typing import Any, Self

import torch

from ..runtime.checks import one_of
from .answer import Answer
from .checkpoint import open_checkpoint
from .core import Core
from .loading import choose_target, load
from .options import Launch, Sampling, WeightFormat
from .results import Completion, Piece, join
from .scheduler.request import Event, Request, not_finite_error
from .scheduler.updates import Update, checked_update
from .scheduler.worker import Executor
from .scores import Scores
from .text.prompts import Prompt, is_chat
from .text.tokenizer import Tokenizer


class Engine:
    """Generates text from a Hugging Face checkpoint. Make one with `from_pretrained`.

    Any number of threads may call one engine; their sequences share its steps.
    """

    def __init__(
        self,
        executor: Executor,
        tokenizer: Tokenizer | None,
        prefix_cache: bool = True,
        *,
        generation_config: Mapping[str, Any] | None = None,
        revision: str | None = None,
    ) -> None:
        self._tokenizer, self._revision = tokenizer, revision
        self._generation_config = MappingProxyType(dict(generation_config or {}))
        self._name, self._device = executor.name, executor.device
        self._core = Core(executor, tokenizer, prefix_cache)
        self._worker = self._core.worker
        weakref.finalize(self, self._worker.close)

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str] | torch.nn.Module,
        device: str | int | torch.device | None = None,
        max_context: int | None = None,
        kv_tokens: int | None = None,
        launch: Launch | None = None,
        weight_format: WeightFormat = "auto",
        prefix_cache: bool = True,
        *,
        revision: str | None = None,
        token: str | bool | None = None,
        tokenizer: Any = None,
        adapter: str | os.PathLike[str] | None = None,
        chat_template: str | None = None,
    ) -> Self:
        """Loads a hub id, a folder or a transformers model, which is copied and left unchanged.

        device: the current GPU if there is one, else the CPU.
        max_context: the most tokens of one sequence. Default: 4096, or the model's limit if less.
        kv_tokens: the size of the KV pool that all sequences share. Default: 16 whole contexts,
            cut to 2 GiB but never below one context.
        weight_format: how the kernel holds the matrices. "packed" takes about 12 bits a weight and
            gives the bits of "bf16"; "auto" takes the faster, or a quantised checkpoint's own.
            "fp8" and "nf4" quantise while loading, which changes the results.
        prefix_cache: keeps the KV of finished sequences, for prompts that start the same way.
        revision, token: a branch, tag or commit of the hub id, and the hub's access token.
        tokenizer: a hub id, a folder or a transformers tokenizer, in place of the model's own.
        adapter: the hub id or folder of a LoRA to merge. One beside the model needs no naming.
        chat_template: the text of a Jinja template, in place of the tokenizer's own.
        """
        one_of("prefix_cache", prefix_cache, (True, False))
        target = choose_target(device)
        checkpoint = open_checkpoint(
            model,
            revision=revision,
            token=token,
            tokenizer=tokenizer,
            adapter=adapter,
            chat_template=chat_template,
        )
        return cls(
            load(checkpoint, target, max_context, kv_tokens, launch, weight_format),
            checkpoint.tokenizer,
            prefix_cache,
            generation_config=checkpoint.generation_config,
            revision=checkpoint.revision,
        )

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer with its chat template, or None if the model came without one."""
        return self._tokenizer

    @property
    def generation_config(self) -> Mapping[str, Any]:
        """The checkpoint's own generation settings, under transformers' names."""
        return self._generation_config

    @property
    def revision(self) -> str | None:
        """The hub commit in use, or None if the model did not come from the hub."""
        return self._revision

    @property
    def executor(self) -> str:
        """What runs the model and where, in words."""
        return self._name

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def max_context(self) -> int:
        return self._core.capacity.context

    @property
    def kv_tokens(self) -> int:
        return self._core.capacity.kv_tokens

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
        answers = []
        for number, (prompt, chosen) in enumerate(zip(prompts, samplings, strict=True)):
            try:
                answers.append(self._answer(prompt, _merge(chosen, {}), events))
            except (TypeError, ValueError) as error:
                raise type(error)(f"prompt {number}: {error}") from None
        pieces: dict[Answer, list[Piece]] = {answer: [] for answer in answers}
        with contextlib.closing(self._run(answers, events)) as arrivals:
            for answer, piece in arrivals:
                pieces[answer].append(piece)
        return [join(parts) for parts in pieces.values()]

    def stream(
        self, prompt: Prompt, sampling: Sampling | None = None, **fields: Any
    ) -> Generator[Piece, None, None]:
        """Like `generate`, piece by piece. Closing or dropping the iterator stops the work."""
        events: SimpleQueue[Event] = SimpleQueue()
        answer = self._answer(prompt, _merge(sampling, fields), events)

        def pieces() -> Generator[Piece, None, None]:
            with contextlib.closing(self._run([answer], events)) as arrivals:
                yield from (piece for _, piece in arrivals)

        return pieces()

    def logits(self, token_ids: Sequence[int]) -> torch.Tensor:
        """The logits after each token: float32 [len, vocabulary], on the engine's device."""
        ids = self._core.ids_to_read(token_ids)
        shape = len(ids), self._core.model.vocabulary
        logits = torch.empty(shape, dtype=torch.float32, device=self.device)
        if logits.is_cuda:  # the memory may still be in use on the caller's stream
            torch.cuda.current_stream(self.device).synchronize()
        self._await(Request, tokens=ids, limit=len(ids), logits=logits)
        if not logits.amax(1).isfinite().all():
            raise not_finite_error()
        return logits

    def score(self, token_ids: Sequence[int]) -> list[float]:
        """The log-prob of each token after the first, given those before it."""
        ids = self._core.ids_to_read(token_ids)
        scores = Scores(ids)
        self._await(Request, tokens=ids, limit=len(ids), scores=scores)
        if any(map(math.isnan, scores.logprobs)):
            raise not_finite_error()
        return scores.logprobs

    def update_weights(self, state_dict: Mapping[str, torch.Tensor]) -> None:
        """Copies in some or all of the tensors, by transformers' names, and voids the cache.

        Sequences that came before the call finish on the old weights; later ones get the new.
        """
        weights = checked_update(self._core.program, state_dict)
        for device in {tensor.device for tensor in state_dict.values() if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()  # an optimiser may still be writing
        self._await(Update, weights=weights)

    def close(self) -> None:
        """Stops all work and frees the memory. Calls that are under way raise an error."""
        self._worker.close()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _answer(self, prompt: Prompt, sampling: Sampling, events: SimpleQueue[Event]) -> Answer:
        return self._core.answer(self._core.ids(prompt), sampling, events, is_chat(prompt))

    def _await(self, kind: type[Request], **fields: Any) -> None:
        """Runs a request that samples nothing."""
        events: SimpleQueue[Event] = SimpleQueue()
        request = kind(events=events, **fields)
        try:
            self._worker.submit([request])
            if (error := events.get().error) is not None:
                raise error
        finally:
            request.cancelled = True

    def _run(
        self, answers: list[Answer], events: SimpleQueue[Event]
    ) -> Generator[tuple[Answer, Piece], None, None]:
        """Text is made here, in the caller's thread, so that it never holds up a step."""
        unfinished = {answer.request: answer for answer in answers}
        try:
            self._worker.submit(unfinished)
            while unfinished:
                event = events.get()
                if (answer := unfinished.get(event.request)) is None:
                    continue  # the executor ran past a stop string
                piece = answer.read([event])
                if piece.finish_reason:
                    del unfinished[event.request]
                yield answer, piece
        finally:
            for answer in answers:
                answer.request.cancelled = True


def core_of(engine: Engine) -> Core:
    """For the server. The engine must outlive it."""
    return engine._core


def _merge(sampling: object, fields: dict[str, Any]) -> Sampling:
    if not isinstance(sampling, Sampling | None):
        raise TypeError(f"sampling must be a rooftop.Sampling, not {sampling!r:.40}")
    return dataclasses.replace(sampling or Sampling(), **fields)
