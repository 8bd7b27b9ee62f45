"""`rooftop generate` and `rooftop chat`."""

import contextlib
import sys
import time
from collections.abc import Generator
from dataclasses import replace
from typing import Annotated

import typer
from typer import Option

from ..engine import Engine, Piece, Sampling
from ..engine.options import DEFAULT_DRAFTER
from ..engine.text.replies import THINKING_FORMATS
from .options import (
    Adapter,
    ChatTemplate,
    Device,
    Drafter,
    FormatOption,
    JsonSchema,
    MaxContext,
    Model,
    Raw,
    Revision,
    Stop,
    Temperature,
    TopK,
    TopP,
    decoded,
    open_engine,
)
from .terminal import note, write

CHAT_HELP = "Ctrl-C stops an answer, /clear forgets the conversation, /exit or Ctrl-D leaves."

System = Annotated[str | None, Option(help="A system message.")]
MaxTokens = Annotated[int, Option(help="The most new tokens.")]
MinP = Annotated[float, Option(help="Drop tokens below this share of the top probability.")]
Seed = Annotated[int | None, Option(help="Repeats a sampled answer.")]


def generate(
    prompt: Annotated[str, typer.Argument(help="The prompt, or - to read standard input.")],
    model: Model,
    raw: Raw = False,
    system: System = None,
    max_tokens: MaxTokens = 256,
    temperature: Temperature = 0.0,
    top_k: TopK = 0,
    top_p: TopP = 1.0,
    min_p: MinP = 0.0,
    seed: Seed = None,
    stop: Stop = None,
    json_schema: JsonSchema = None,
    max_context: MaxContext = None,
    weight_format: FormatOption = "auto",
    drafter: Drafter = DEFAULT_DRAFTER,
    device: Device = None,
    revision: Revision = None,
    adapter: Adapter = None,
    chat_template: ChatTemplate = None,
) -> None:
    """Stream the answer to one prompt."""
    sampling = Sampling(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=seed,
        stop=stop or (),
        json_schema=decoded(json_schema.read_bytes(), str(json_schema)) if json_schema else None,
    )
    if prompt == "-":
        prompt = decoded(sys.stdin.buffer.read(), "standard input")
    if not prompt:
        raise ValueError("the prompt is empty")
    with open_engine(
        model,
        revision=revision,
        adapter=adapter,
        chat_template=chat_template,
        device=device,
        max_context=max_context,
        weight_format=weight_format,
        drafter=drafter,
    ) as engine:
        is_chat = _has_template(engine) and not raw
        if system is not None and not is_chat:
            raise ValueError("--system needs a chat template, which --raw or this model lacks")
        sampling = _showing_thinking(engine, sampling)
        messages = [*_opening(system), {"role": "user", "content": prompt}]
        _answer(engine, engine.stream(messages if is_chat else prompt, sampling), sampling, [])


def chat(
    model: Model,
    system: System = None,
    max_tokens: MaxTokens = 1024,
    temperature: Temperature = 0.0,
    top_k: TopK = 0,
    top_p: TopP = 1.0,
    min_p: MinP = 0.0,
    seed: Seed = None,
    max_context: MaxContext = None,
    weight_format: FormatOption = "auto",
    drafter: Drafter = DEFAULT_DRAFTER,
    device: Device = None,
    revision: Revision = None,
    adapter: Adapter = None,
    chat_template: ChatTemplate = None,
) -> None:
    """Hold a conversation. Ctrl-C stops an answer, /clear forgets, and /exit or Ctrl-D leaves."""
    sampling = Sampling(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=seed,
    )
    with open_engine(
        model,
        revision=revision,
        adapter=adapter,
        chat_template=chat_template,
        device=device,
        max_context=max_context,
        weight_format=weight_format,
        drafter=drafter,
    ) as engine:
        if not _has_template(engine):
            raise ValueError(f"{model} has no chat template; use rooftop generate")
        note(CHAT_HELP)
        sampling, messages = _showing_thinking(engine, sampling), _opening(system)
        for line in _lines():
            if line == "/clear":
                messages = _opening(system)
                continue
            question = {"role": "user", "content": line}
            try:
                pieces = engine.stream([*messages, question], sampling)
            except ValueError as error:
                note(f"rooftop: {error}. That message was not added; /clear starts afresh.")
                continue
            said: list[str] = []
            with contextlib.suppress(KeyboardInterrupt):
                _answer(engine, pieces, sampling, said)
            messages += [question, {"role": "assistant", "content": "".join(said)}]


def _has_template(engine: Engine) -> bool:
    return engine.tokenizer is not None and engine.tokenizer.has_template


def _showing_thinking(engine: Engine, sampling: Sampling) -> Sampling:
    """Keeps markers that are special tokens, or the thinking would run into the answer."""
    assert engine.tokenizer is not None
    markers = (marker for each in THINKING_FORMATS for marker in (each.open, each.close))
    return replace(sampling, show_special_tokens=engine.tokenizer.special_tokens_in(markers))


def _opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def _lines() -> Generator[str, None, None]:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - gives input() line editing and history
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except EOFError:
            return
        except KeyboardInterrupt:  # drops the line, not the conversation
            line = "/help"
            note("")
        if line == "/exit":
            return
        if line == "/help":
            note(CHAT_HELP)
        elif line:
            yield line


def _answer(
    engine: Engine, pieces: Generator[Piece, None, None], sampling: Sampling, said: list[str]
) -> None:
    """Prints the text and then one line of figures. `said` keeps the text even if interrupted."""
    start, arrivals, drafted, accepted = time.perf_counter(), [], 0, 0
    try:
        for piece in pieces:
            arrivals += [time.perf_counter()] * len(piece.token_ids)
            drafted, accepted = drafted + piece.drafted_tokens, accepted + piece.accepted_tokens
            said.append(piece.text)
            write(piece.text, sys.stdout)
    finally:
        pieces.close()
        write("\n", sys.stdout)

    facts = [engine.executor, f"first token in {(arrivals[0] - start) * 1e3:.0f} ms"]
    if (elapsed := arrivals[-1] - arrivals[0]) > 0:
        facts.append(f"{len(arrivals)} tokens at {(len(arrivals) - 1) / elapsed:.1f} tokens/s")
    if drafted:
        facts.append(f"{accepted} of {drafted} drafts accepted")
    if sampling.temperature:
        facts.append(f"seed {piece.seed}")
    if piece.finish_reason == "length":
        limit = "--max-tokens" if len(arrivals) == sampling.max_tokens else "--max-context"
        facts.append(f"cut off by {limit}")
    note(f"[{', '.join(facts)}]")
