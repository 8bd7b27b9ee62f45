"""The public face of the engine."""

import dataclasses
import os
import secrets
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from functools import cached_property, partial
from queue import SimpleQueue
from types import MappingProxyType
from typing import Any, Self, Unpack

import torch

from ..runtime.card import beside_captures
from ..runtime.checks import one_of
from .capacity import DEFAULT_SEQUENCES, KvTokens
from .checkpoint import open_checkpoint
from .executor import Executor, Sampled, not_finite_error
from .generation import Answer, Generation, Inbox, checked_logprobs
from .loading import choose_target, load
from .options import Launch, Sampling, WeightFormat
from .results import Completion, Piece, Stats
from .scheduler.request import Command, Event, Request, Ticket
from .scheduler.worker import Worker, closed_error
from .text.answers import ChatOptions, Splitter, chat_of
from .text.chats import ChatPrompt, Chats
from .text.constraints import constraints_of
from .text.detokenizer import TextStream
from .text.grammars import Compiler, Matcher, plain_grammar
from .text.prompts import ContextError, FieldError, Prompt, checked_ids, is_chat, prompt_ids
from .text.tokenizer import Tokenizer
from .weights.binding import bind_update

SEED_BITS = 53  # of a seed that we choose, so that it is exact in any reader of JSON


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
        self._program, self._capacity = executor.program, executor.capacity
        model = executor.program.model
        self._compiler = None
        if tokenizer and model.end_tokens:
            self._compiler = Compiler(tokenizer, model.vocabulary, model.end_tokens)
        self._worker = Worker(executor, prefix_cache)
        weakref.finalize(self, self._worker.close)

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str] | torch.nn.Module,
        device: str | int | torch.device | None = None,
        max_context: int | None = None,
        kv_tokens: KvTokens = None,
        launch: Launch | None = None,
        weight_format: WeightFormat = "auto",
        prefix_cache: bool = True,
        *,
        max_sequences: int = DEFAULT_SEQUENCES,
        revision: str | None = None,
        token: str | bool | None = None,
        tokenizer: Any = None,
        adapter: str | os.PathLike[str] | None = None,
        chat_template: str | None = None,
    ) -> Self:
        """Loads a hub id, a folder or a transformers model, which is copied and left unchanged.

        device: the current GPU if there is one, else the CPU.
        max_context: the most tokens of one sequence. Default: the model's limit, cut to the pool.
        kv_tokens: the size of the KV pool that all sequences share. "max" fills 90% of the free
            memory. Default: a pool that starts small, and grows that far if sequences need it.
        weight_format: how the kernel holds the matrices. "packed" takes about 12 bits a weight and
            gives the bits of "bf16"; "auto" takes the faster, or a quantised checkpoint's own.
            "fp8", "nf4", "int4" and "nvfp4" quantise while loading, which changes the results.
        prefix_cache: keeps the KV of finished sequences, for prompts that start the same way.
        max_sequences: the most sequences that run at a time, up to 1024. More wait their turn.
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
            load(checkpoint, target, max_context, kv_tokens, launch, weight_format, max_sequences),
            checkpoint.tokenizer,
            prefix_cache,
            generation_config=checkpoint.generation_config,
            revision=checkpoint.revision,
        )

    @property
    def tokenizer(self) -> Tokenizer | None:
        """Gives the tokenizer with its chat template, or None if the model came without one."""
        return self._tokenizer

    @property
    def generation_config(self) -> Mapping[str, Any]:
        """Gives the checkpoint's own generation settings, under transformers' names."""
        return self._generation_config

    @property
    def revision(self) -> str | None:
        """Gives the hub commit in use, or None if the model did not come from the hub."""
        return self._revision

    @property
    def executor(self) -> str:
        """Says in words what runs the model, and where."""
        return self._name

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def max_context(self) -> int:
        return self._capacity.context

    @property
    def kv_tokens(self) -> int:
        """Gives the most tokens that the KV pool may hold. It need not have grown so far."""
        return self._capacity.kv_tokens

    @property
    def max_sequences(self) -> int:
        return self._capacity.sequences

    @property
    def vocab_size(self) -> int:
        """Counts the model's rows of logits, which may be more than the tokenizer has tokens."""
        return self._program.model.vocabulary

    def encode(self, prompt: Prompt) -> list[int]:
        """Gives the token ids that the model would read for a string, ids or chat messages."""
        return prompt_ids(prompt, self._tokenizer, self.vocab_size, self.max_context)

    def generate(
        self, prompt: Prompt, sampling: Sampling | None = None, **fields: Any
    ) -> Completion:
        """Continues a string, token ids or chat messages. `fields` override those of `sampling`.

        A chat may also have `tools`, `tool_choice` and `chat_template_kwargs`, in every method.
        """
        return self._one(prompt, sampling, fields).start()._collect()[0]

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | Sequence[Sampling] | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]:
        """Continues each prompt, with one `Sampling` for all or one for each."""
        return self.submit(prompts, sampling, **options)._collect()

    def stream(
        self, prompt: Prompt, sampling: Sampling | None = None, **fields: Any
    ) -> Generator[Piece, None, None]:
        """Continues one prompt piece by piece. Closing or dropping the iterator stops the work."""
        batch = self._one(prompt, sampling, fields)

        def pieces() -> Generator[Piece, None, None]:
            generation = batch.start()
            try:
                yield from generation
            finally:
                generation.cancel()

        return pieces()

    def submit(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | Sequence[Sampling] | None = None,
        *,
        templated: bool = False,
        **options: Unpack[ChatOptions],
    ) -> Generation:
        """Checks all the prompts and starts them, with one `Sampling` for all or one for each.

        templated: says that prompts given as ids came from the chat template. An answer is then a
            text of its own, as a chat's is, and a SentencePiece model's first space is left out.
        """
        if isinstance(prompts, str | Mapping):
            raise TypeError("prompts must be a list of prompts; for a single one use generate")
        prompts = list(prompts)
        samplings = sampling if isinstance(sampling, Sequence) else [sampling] * len(prompts)
        if len(samplings) != len(prompts):
            raise ValueError(f"there are {len(prompts)} prompts but {len(samplings)} samplings")
        batch = _Batch(self, options)
        for number, (prompt, chosen) in enumerate(zip(prompts, samplings, strict=True)):
            try:
                batch.add(prompt, _checked(chosen), templated)
            except (TypeError, ValueError) as error:
                if isinstance(error, FieldError):  # which keeps its field
                    error.args = (f"prompt {number}: {error}",)
                    raise
                raise type(error)(f"prompt {number}: {error}") from None
        return batch.start()

    def stats(self) -> Stats:
        """Counts the sequences and the KV pages, and says whether the engine can still run."""
        worker, pools, policy = self._worker, self._worker.cache.pools, self._worker.policy
        return Stats(
            running=sum(not request.is_over for request in list(policy.running)),
            waiting=sum(not request.is_over for request in list(policy.waiting)),
            preemptions=policy.preemptions,
            late_masks=executor.late_masks if (executor := worker.executor) else 0,
            free_pages=sum(len(pool.free) for pool in pools),
            cached_pages=sum(len(pool.idle) for pool in pools),
            used_pages=sum(pool.size - pool.available for pool in pools),
            fault=worker.fault,
            closed=worker.executor is None,
        )

    def logits(self, token_ids: Sequence[int]) -> torch.Tensor:
        """Returns the logits after each token, as float32 [len, vocabulary] on the device."""
        ids = self._ids_to_read(token_ids)
        shape = len(ids), self.vocab_size
        with beside_captures(self.device):
            logits = torch.empty(shape, dtype=torch.float32, device=self.device)
            if logits.is_cuda:  # the memory may still be in use on the caller's stream
                torch.cuda.current_stream(self.device).synchronize()
            self._await(Request, tokens=ids, max_length=len(ids), logits=logits)
            if not logits.amax(1).isfinite().all():
                raise not_finite_error()
        return logits

    def score(self, token_ids: Sequence[int]) -> list[float]:
        """Returns the log-prob of each token after the first, given those before it."""
        ids, scores = self._ids_to_read(token_ids), list[Sampled]()
        self._await(Request, tokens=ids, max_length=len(ids), scores=scores)
        return checked_logprobs(scores)

    def update_weights(self, state_dict: Mapping[str, torch.Tensor]) -> None:
        """Copies in some or all of the tensors, by transformers' names, and voids the cache.

        Sequences that came before the call finish on the old weights; later ones get the new.
        """
        with beside_captures(self.device):
            parts = bind_update(self._program, state_dict)
            for device in {tensor.device for tensor in state_dict.values() if tensor.is_cuda}:
                torch.cuda.current_stream(device).synchronize()  # an optimiser may still be writing
        self._await(Command, action=lambda executor: executor.update(parts))

    def close(self) -> None:
        """Stops all work and frees the memory. Calls that are under way raise an error."""
        with beside_captures(self.device):
            self._worker.close()
            if self._compiler:
                self._compiler.close()
            if self.device.type == "cuda":
                torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def _chats(self) -> Chats | None:
        return None if self._tokenizer is None else Chats(self._tokenizer)

    def _one(self, prompt: Prompt, sampling: Sampling | None, fields: dict[str, Any]) -> "_Batch":
        options: Any = {n: fields.pop(n) for n in ChatOptions.__optional_keys__ & fields.keys()}
        batch = _Batch(self, options)
        batch.add(prompt, dataclasses.replace(_checked(sampling), **fields), templated=False)
        return batch

    def _ids_to_read(self, token_ids: Sequence[int]) -> list[int]:
        ids = checked_ids(token_ids, self.vocab_size, self.max_context)
        self._check_room(len(ids), f"{len(ids)} tokens")
        return ids

    def _check_room(self, tokens: int, what: str) -> None:
        if self._worker.executor is None:
            raise closed_error()
        if tokens > self.kv_tokens:
            raise ContextError(
                f"{what} can never fit the pool of kv_tokens={self.kv_tokens}; raise that"
            )

    def _await(self, kind: type[Ticket], **fields: Any) -> None:
        """Runs a command, or a request that samples nothing."""
        events: SimpleQueue[Event] = SimpleQueue()
        ticket = kind(events=events, **fields)
        try:
            self._worker.submit([ticket])
            if (error := events.get().error) is not None:
                raise error
        finally:
            ticket.cancel()


class _Batch:
    """Makes checked requests of prompts. What several samples share is prepared only once."""

    def __init__(self, engine: Engine, options: ChatOptions) -> None:
        self._engine, self._inbox = engine, Inbox()
        self._chat = chat_of(options)
        self._answers: list[Answer] = []
        self._prompt: object = object()  # the latest
        self._ids: list[int] = []
        self._chat_prompt: ChatPrompt | None = None
        self._biases: Mapping[int, float] = {}  # the latest that were checked
        self._spellings: dict[tuple[str, ...], dict[int, str]] = {}
        self._matchers: dict[str, Matcher] = {}  # by grammar, at the start of an answer

    def add(self, prompt: Prompt, sampling: Sampling, templated: bool) -> None:
        if prompt is not self._prompt:
            self._prompt, self._chat_prompt = prompt, (chat := self._as_chat(prompt))
            self._ids = self._engine.encode(chat.ids if chat else prompt)
        request, chat = self._request(self._ids, sampling), self._chat_prompt
        request.matcher = self._matcher(chat, sampling)
        text = self._text_stream(sampling, after=() if templated or chat else self._ids)
        splitter = self._splitter(chat, sampling) if chat else None
        self._answers.append(Answer(len(self._answers), request, text, splitter))

    def start(self) -> Generation:
        generation = Generation(self._engine, self._inbox, self._answers)
        self._engine._worker.submit([answer.request for answer in self._answers])
        return generation

    def _as_chat(self, prompt: Any) -> ChatPrompt | None:
        engine, chat = self._engine, self._chat
        if is_chat(prompt) and engine._chats is not None:
            chat = dataclasses.replace(chat, messages=prompt)
            return engine._chats.prompt(chat, engine.max_context)
        if chat.tools or chat.constraints or chat.variables:
            raise ValueError("tools and chat_template_kwargs need a chat and a tokenizer")
        return None

    def _matcher(self, chat: ChatPrompt | None, sampling: Sampling) -> Matcher | None:
        engine, write = self._engine, chat.grammar if chat else plain_grammar
        if (grammar := write(constraints_of(sampling))) is None:
            return None
        if sampling.ignore_eos:
            raise ValueError(f"ignore_eos cannot be used together with {grammar.field}")
        if engine._compiler is None:
            raise FieldError(grammar.field, "needs a model with a tokenizer and an end token")
        if grammar not in self._matchers:
            self._matchers[grammar] = engine._compiler.compile(grammar)
        return self._matchers[grammar].copy()

    def _splitter(self, chat: ChatPrompt, sampling: Sampling) -> Splitter:
        if (shown := sampling.show_special_tokens) is True or not chat.markers:
            return Splitter(chat, None)
        marked = dataclasses.replace(sampling, show_special_tokens=(*(shown or ()), *chat.markers))
        return Splitter(chat, self._text_stream(marked, after=()))

    def _request(self, ids: list[int], sampling: Sampling) -> Request:
        engine = self._engine
        context, vocabulary = engine.max_context, engine.vocab_size
        if len(ids) == context and sampling.max_tokens:
            raise ContextError(
                f"the prompt's {len(ids)} tokens leave no room in max_context={context}"
            )
        if sampling.logit_bias is not self._biases:
            if (token := max(sampling.logit_bias, default=0)) >= vocabulary:
                raise ValueError(f"logit_bias key must be from 0 to {vocabulary - 1}, not {token}")
            self._biases = sampling.logit_bias
        limit = min(len(ids) + sampling.max_tokens, context)
        engine._check_room(limit, f"{len(ids)} prompt tokens and {limit - len(ids)} new ones")
        return Request(
            tokens=list(ids),
            max_length=limit,
            events=self._inbox,
            sampling=sampling,
            seed=secrets.randbits(SEED_BITS) if sampling.seed is None else sampling.seed,
            end_tokens=frozenset() if sampling.ignore_eos else engine._program.model.end_tokens,
            scores=[] if sampling.prompt_logprobs else None,
            cache_salt=sampling.cache_salt,
        )

    def _text_stream(self, sampling: Sampling, after: Sequence[int]) -> TextStream:
        tokenizer, shown = self._engine.tokenizer, sampling.show_special_tokens
        if tokenizer is None:
            if sampling.stop:
                raise ValueError("stop strings need a tokenizer, and this model came without one")
            return TextStream(lambda _: "", ())
        if shown is True:
            decode = partial(tokenizer.decode, special_tokens=True)
            return TextStream(decode, sampling.stop, after, None, sampling.include_stop)
        wanted = (*sampling.stop, *(shown or ()))
        if wanted not in self._spellings:
            self._spellings[wanted] = {
                token: tokenizer.decode([token], special_tokens=True)
                for token in tokenizer.hidden_tokens(wanted)
            }
        spelt = self._spellings[wanted]
        return TextStream(tokenizer.decode, sampling.stop, after, spelt, sampling.include_stop)


def _checked(sampling: object) -> Sampling:
    if not isinstance(sampling, Sampling | None):
        raise TypeError(f"sampling must be a rooftop.Sampling, not {sampling!r:.40}")
    return sampling or Sampling()
