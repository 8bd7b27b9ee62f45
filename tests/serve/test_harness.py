"""lm-evaluation-harness scores a task through the server as it does through transformers."""

import json

import pytest

from ..engine.executors import engine_on
from .servers import served

pytestmark = [pytest.mark.slow, pytest.mark.network]

QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a large fish"]),
    ("Two plus two equals", ["four", "nine", "twenty-two"]),
    ("The largest planet in the solar system is", ["Jupiter", "Mars", "the Moon"]),
    ("Water freezes at zero degrees", ["Celsius", "Fahrenheit", "north"]),
    ("The author of Hamlet is", ["William Shakespeare", "Jane Austen", "Homer"]),
    ("The atomic number of tungsten is", ["74", "47", "12"]),
    ("A crème brûlée is a kind of", ["dessert", "soupe à l'oignon", "日本語"]),
    ("The capital of Australia is", ["Canberra", "Sydney", "Perth"]),
]


def test_local_completions_equals_the_hf_backend(smollm, tmp_path, monkeypatch):
    lm_eval = pytest.importorskip("lm_eval", reason="needs the extra `harness`")
    rows = [json.dumps({"question": text, "choices": choices}) for text, choices in QUESTIONS]
    (data := tmp_path / "questions.jsonl").write_text("\n".join(rows))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "doc_to_text": "question",
    }
    choose = {"task": "choose", "output_type": "multiple_choice", "doc_to_choice": "choices"}
    choose |= {"doc_to_target": 0, "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]}
    write = {"task": "write", "output_type": "generate_until", "doc_to_target": "{{choices[0]}}"}
    write["generation_kwargs"] = {"until": [".", ",", ";", "!", "?", "\n"], "max_gen_toks": 6}
    write["metric_list"] = [{"metric": "exact_match", "regexes_to_ignore": ["^ "]}]

    def evaluate(backend, **options):
        tasks = json.loads(json.dumps([common | choose, common | write]))
        done = lm_eval.simple_evaluate(backend, options, tasks, batch_size=4, device="cpu")
        answers = {
            task: [s["filtered_resps"] for s in done["samples"][task]] for task in done["samples"]
        }
        scored = [pair for question in answers["choose"] for pair in question]
        return done["results"], answers["write"], *zip(*scored, strict=True)

    with served(engine_on("float32", smollm, prefix_cache=True)) as server:
        ours = evaluate("local-completions", model="test", base_url=f"{server.url}/v1/completions")
    results, written, likelihoods, greedy = evaluate("hf", pretrained=smollm, dtype="float32")
    assert ours == (results, written, pytest.approx(likelihoods, abs=1e-3), greedy)
    assert set(greedy) == {True, False}
    assert 0 < results["choose"]["acc,none"] < 1
