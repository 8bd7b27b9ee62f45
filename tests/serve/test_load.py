"""Mixed requests from many clients, a tenth of them cancelled, on a pool that is too small."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
import torch

from rooftop import Engine
from rooftop.bench.serve import SHAPE, word_tokenizer
from rooftop.bench.shapes import SHAPES, random_model
from rooftop.engine.checkpoint import open_checkpoint
from rooftop.engine.loading import choose_target, load

from ..engine.executors import Ledger, eventually, free_pages
from .servers import CHAT, TEXT, events_of, served

SAMPLINGS = [{"temperature": 0}, {}, {"top_p": 0.8}, {"top_k": 20, "min_p": 0.01}, {"n": 3}]
SAMPLINGS += [{"presence_penalty": -1.5, "frequency_penalty": 0.4}, {"repetition_penalty": 1.3}]
SAMPLINGS += [{"logit_bias": {"300": 9, "301": -3}}, {"stop": [" a", "z "]}]


def mixed_requests(count, engine, scores):
    chance, context = random.Random(0), engine.max_context

    def words(most):
        return chance.choices(range(257, engine.vocab_size), k=chance.randint(1, most))

    prefixes = [[], *(words(context // 2) for _ in range(7))]
    for number in range(count):
        prefix, question = chance.choice(prefixes), words(context // 16)
        body = {
            "seed": number,
            "max_tokens": chance.randint(1, context // chance.choice([3, 16, 16])),
            "return_token_ids": True,
        }
        body |= {"stream": chance.random() < 0.6, **chance.choice(SAMPLINGS)}
        if number % 100 == 0:  # these outgrow the pool together, however fast the engine is
            prefix, body = (
                [],
                body | {"n": 4, "max_tokens": context, "ignore_eos": True, "stop": None},
            )
        top = chance.choice([0, 0, 1, 20]) if number % 100 else 0
        if chance.random() < 0.5:
            turns = {"system": prefix, "user": question}.items()
            messages = [
                {"role": role, "content": engine.tokenizer.decode(ids)} for role, ids in turns
            ]
            yield CHAT, body | {"messages": messages, "logprobs": True, "top_logprobs": top}
        else:
            echo = scores and top < 20 and chance.random() < 0.2
            yield TEXT, body | {"prompt": prefix + question, "logprobs": top, "echo": echo}


def send(url, path, body, leaves=None):
    """Each choice's ids, text, log-probs and ending. None if it `leaves` after that many lines."""
    connection = HTTPConnection(urlsplit(url).netloc, timeout=300)
    try:
        connection.request("POST", path, json.dumps(body))
        if leaves is not None and not body["stream"]:
            return None
        response = connection.getresponse()
        assert response.status == 200, response.read()
        if leaves is not None:
            for _ in range(leaves):
                response.readline()
            return None
        text = response.read().decode()
    finally:
        connection.close()

    answers = {}
    for chunk in events_of(text) if body["stream"] else [json.loads(text)]:
        assert "error" not in chunk
        for choice in chunk["choices"]:
            message = choice.get("message") or choice.get("delta") or {}
            columns = {key: values or [] for key, values in choice["logprobs"].items()}
            columns |= {"ids": choice["token_ids"], "end": choice["finish_reason"] or ""}
            columns["text"] = choice.get("text") or message.get("content", "")
            for key, values in columns.items():
                answers.setdefault((choice["index"], key), []).extend(values)
    return {key: hash(repr(values)) for key, values in answers.items()}


def check_load(engine, count, clients, scores):
    requests, chance = list(mixed_requests(count, engine, scores)), random.Random(1)
    cancelled = {
        number: chance.randrange(12) for number in chance.sample(range(count), count // 10)
    }
    pages = free_pages(engine)
    with served(engine) as server:
        with ThreadPoolExecutor(clients) as threads:
            calls = [
                threads.submit(send, server.url, *request, cancelled.get(number))
                for number, request in enumerate(requests)
            ]
        answers = [call.result() for call in calls]
        eventually(lambda: server.metric("running") + server.metric("waiting") == 0)
        assert free_pages(engine) == pages
        assert server.metric("sequences_total", reason="error") == 0
        assert server.metric("responses_total", status="500") == 0
        assert server.metric("sequences_total", reason="cancelled") > 0
        assert server.metric("preemptions_total") > 0
        assert server.metric("cached_tokens_total") > 0

        assert sum(answer is not None for answer in answers) == count - count // 10
        for number, ((path, body), answer) in enumerate(zip(requests, answers, strict=True)):
            if answer is not None:
                uncached = {"stream": False, "cache_salt": str(number)}
                assert send(server.url, path, body | uncached) == answer, number


def test_a_small_load():
    ledger = Ledger(context=256, kv_tokens=640, vocabulary=2000)
    ledger.before_step = lambda: time.sleep(1e-5)  # as on a card, others run during a step
    check_load(Engine(ledger, word_tokenizer(2000)), count=150, clients=24, scores=False)


@pytest.mark.gpu
def test_two_thousand_requests_from_64_clients():
    """Two of the model's layers, since each answer is made again alone."""
    card = torch.device("cuda", 0)
    model = random_model(SHAPE, card)
    model.model.layers, model.config.num_hidden_layers = model.model.layers[:2], 2
    executor = load(open_checkpoint(model), choose_target(card), 512, kv_tokens=1536)
    engine = Engine(executor, word_tokenizer(SHAPES[SHAPE]["vocab_size"]))
    check_load(engine, count=2000, clients=64, scores=True)
