"""The public face of the engine."""

import contextlib
import os
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial
from queue import SimpleQueue
from types import MappingProxyType
from typing import Any, Self, overload

import torch

from ..runtime.card import beside_captures
from ..runtime.checks import integer, one_of
from ..runtime.progress import counting_answers
from .capacity import DEFAULT_SEQUENCES, KvTokens
from .checkpoint import open_checkpoint
from .executor import Executor, not_finite_error
from .generation import Generation, checked_logprobs
from .loading import choose_target, drafter_for, load
from .options import DEFAULT_DRAFTER, Launch, Sampling, WeightFormat
from .results import Completion, Piece, Stats
from .scheduler import commands
from .scheduler.request import Command, Event, Request, Ticket
from .scheduler.worker import Worker
from .submission import Frontend, Submission
from .text.prompts import FieldError, Prompt, checked_ids, is_chat, is_many
from .text.tokenizer import Tokenizer
from .updates import NewWeights, send_update

MAX_SAMPLES = 1 << 16  # of one prompt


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
        self._frontend = Frontend(self._program.model, self._capacity, tokenizer, prefix_cache)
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
        drafter: str | os.PathLike[str] = DEFAULT_DRAFTER,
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
        drafter: what guesses tokens ahead, which changes no result: "lookup", the model's own head
            "mtp", "auto" for those that it can have, the hub id or folder of a drafter, or "none".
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
            drafter=drafter_for(target, drafter),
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
        return self._frontend.encode(prompt)

    def generate(
        self, prompt: Prompt, sampling: Sampling | None = None, **fields: Any
    ) -> Completion:
        """Continues a string, token ids or chat messages. `fields` override those of `sampling`.

        A chat may also have `tools`, `tool_choice` and `chat_template_kwargs`, in every method.
        """
        return self._start(self._one(prompt, sampling, fields))._collect()[0]

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | Sequence[Sampling] | None = None,
        n: int = 1,
        *,
        progress: bool = True,
        **fields: Any,
    ) -> list[Completion]:
        """Gives `n` completions of each prompt in turn, with one `Sampling` for all or for each.

        The samples of a prompt share its KV, and have seeds that follow from the given one.
        progress: shows a bar, if standard error is a terminal.
        """
        one_of("progress", progress, (True, False))
        generation = self.submit(prompts, sampling, n, **fields)
        with counting_answers(generation._size, progress) as report:
            return generation._collect(report)

    def stream(
        self, prompt: Prompt, sampling: Sampling | None = None, **fields: Any
    ) -> Generator[Piece, None, None]:
        """Continues one prompt piece by piece. Closing or dropping the iterator stops the work."""
        submission = self._one(prompt, sampling, fields)

        def pieces() -> Generator[Piece, None, None]:
            generation = self._start(submission)
            try:
                yield from generation
            finally:
                generation.cancel()

        return pieces()

    def submit(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | Sequence[Sampling] | None = None,
        n: int = 1,
        *,
        templated: bool = False,
        **fields: Any,
    ) -> Generation:
        """Checks all the prompts and starts them. It takes what `generate_batch` does.

        templated: says that prompts given as ids came from the chat template. An answer is then a
            text of its own, as a chat's is, and a SentencePiece model's first space is left out.
        """
        if isinstance(prompts, str | Mapping):
            raise TypeError("prompts must be a list of prompts; for a single one use generate")
        prompts = list(prompts)
        samplings = sampling if isinstance(sampling, Sequence) else [sampling] * len(prompts)
        if len(samplings) != len(prompts):
            raise ValueError(f"there are {len(prompts)} prompts but {len(samplings)} samplings")
        submission, n = Submission(self._frontend, fields), integer("n", n, 1, MAX_SAMPLES)
        for number, (prompt, chosen) in enumerate(zip(prompts, samplings, strict=True)):
            with _naming(f"prompt {number}"):
                submission.add(prompt, chosen, n, templated)
        return self._start(submission)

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
            asleep=policy.readiness.is_asleep,
            weights_version=policy.readiness.version,
        )

    def logits(self, token_ids: Sequence[int]) -> torch.Tensor:
        """Returns the logits after each token, as float32 [len, vocabulary] on the device."""
        ids = self._fitting(checked_ids(token_ids, self.vocab_size, self.max_context))
        shape = len(ids), self.vocab_size
        with beside_captures(self.device):
            logits = torch.empty(shape, dtype=torch.float32, device=self.device)
            if logits.is_cuda:  # the memory may still be in use on the caller's stream
                torch.cuda.current_stream(self.device).synchronize()
            self._await(partial(Request, tokens=ids, max_length=len(ids), logits=logits))
            if not logits.amax(1).isfinite().all():
                raise not_finite_error()
        return logits

    @overload
    def score(  # type: ignore[overload-overlap]
        self, token_ids: str | Sequence[int], temperature: float | None = None
    ) -> list[float]: ...

    @overload
    def score(
        self, token_ids: Sequence[str | Sequence[int]], temperature: float | None = None
    ) -> list[list[float]]: ...

    def score(self, token_ids: Any, temperature: float | None = None) -> Any:
        """Returns the log-prob of each token after the first, for text or ids, or a list of them.

        temperature: gives the "processed" log-probs of sampling at it, and not the "raw" ones.
        """
        sampling = Sampling(temperature=1 if temperature is None else temperature)
        if not sampling.temperature:
            raise ValueError("temperature must be above 0 for scoring")
        many, makers = is_many(token_ids), []
        for number, each in enumerate(token_ids if many else [token_ids]):
            with _naming(f"sequence {number}") if many else contextlib.nullcontext():
                if is_chat(each):
                    raise TypeError("a chat cannot be scored; give its text or its token ids")
                ids = self._fitting(self.encode(each))
            how: Any = {"sampling": sampling, "tempers_scores": temperature is not None}
            makers.append(partial(Request, tokens=ids, max_length=len(ids), scores=[], **how))
        self._await(*makers)
        scores = [checked_logprobs(maker.keywords["scores"]) for maker in makers]
        return scores if many else scores[0]

    def update_weights(self, state_dict: NewWeights) -> None:
        """Copies in some or all of the tensors, by transformers' names, and voids the cache.

        It takes a dict, (name, tensor) pairs, or a model, whose LoRA it merges. Sequences that came
        before the call finish on the old weights; later ones get the new.
        """
        send_update(self._worker, self._program, state_dict)

    def sleep(self, discard: bool = False) -> None:
        """Lets earlier sequences end, and then gives the KV pool's and the weights' memory back.

        discard: drops the weights until an update has given them all. Else the host keeps them.
        """
        one_of("discard", discard, (True, False))
        action = partial(commands.sleep, self._worker.policy, discards=discard)
        self._await(partial(Command, action=action))

    def wake(self) -> None:
        """Takes the memory again. If there is not enough, it raises and the engine sleeps on."""
        self._await(partial(Command, action=partial(commands.wake, self._worker.policy)))

    def close(self) -> None:
        """Stops all work and frees the memory. Calls that are under way raise an error."""
        with beside_captures(self.device):
            self._worker.close()
            if compiler := self._frontend.compiler:
                compiler.close()
            if self.device.type == "cuda":
                torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _one(self, prompt: Prompt, sampling: Sampling | None, fields: dict[str, Any]) -> Submission:
        submission = Submission(self._frontend, fields)
        submission.add(prompt, sampling)
        self._worker.check_open()
        return submission

    def _start(self, submission: Submission) -> Generation:
        generation = Generation(self, submission.inbox, submission.answers)
        self._worker.submit([answer.request for answer in submission.answers])
        return generation

    def _fitting(self, ids: list[int]) -> list[int]:
        self._worker.check_open()
        self._frontend.check_room(len(ids), f"{len(ids)} tokens")
        return ids

    def _await(self, *makers: Callable[..., Ticket]) -> None:
        """Runs a command, or requests that sample nothing, as one call."""
        events: SimpleQueue[Event] = SimpleQueue()
        tickets = [make(events=events) for make in makers]
        try:
            self._worker.submit(tickets)
            for _ in tickets:
                if (error := events.get().error) is not None:
                    raise error
        finally:
            for ticket in tickets:
                ticket.cancel()


@contextlib.contextmanager
def _naming(which: str) -> Iterator[None]:
    """Says which of a call's many inputs an error is about."""
    try:
        yield
    except FieldError as error:  # which keeps its field
        error.args = (f"{which}: {error}",)
        raise
    except (TypeError, ValueError) as error:
        raise type(error)(f"{which}: {error}") from None
