"""Times vLLM on the workloads of a wide group of `rooftop bench engine`, and checks nothing.

It needs both packages installed, and is written for vLLM 0.26.0. It uses no network.
"""

import argparse
import os
from pathlib import Path
from typing import Any, NamedTuple

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")

import vllm  # first, since it sets variables that PyTorch reads on import

# isort: split
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rooftop import Sampling
from rooftop.bench.engine.workloads import BATCHES, CONTEXT, WIDE, Step, Timer
from rooftop.bench.report import Report
from rooftop.bench.shapes import NAMED_SHAPES, config_of, draw_weights
from rooftop.bench.tables import case_line
from rooftop.runtime.cache import cache_folder

# Fewer than the default, for a quicker start. Every timed batch is padded as it is by default.
GRAPH_SIZES = sorted({1, 2, 4, *range(8, 64, 8), *range(64, 257, 16), 72, 136})
# A fixed cache skips the memory profile, which other processes on the card would upset.
SHARED_CARD = {"kv_cache_memory_bytes": 3 << 29, "gpu_memory_utilization": 0.02}


class Answer(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]


class Extension:
    """vLLM adds these methods to its worker."""

    model_runner: Any

    def draw_usual_weights(self) -> None:
        """Replaces dummy weights, whose logits are so flat that rounding would not show."""
        draw_weights(self.model_runner.get_model())
        torch.cuda.synchronize()

    def card_name(self) -> str:
        return torch.cuda.get_device_name()


class Vllm:
    def __init__(self, shape: str, shares_card: bool) -> None:
        folder = cache_folder() / "vllm" / shape  # its name is in the key of the compile cache
        config = config_of(shape)
        config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
        config.save_pretrained(folder)
        self._llm = vllm.LLM(
            str(folder),
            load_format="dummy",
            dtype="bfloat16",
            skip_tokenizer_init=True,
            enable_prefix_caching=False,
            max_model_len=CONTEXT,
            max_num_seqs=max(BATCHES),
            compilation_config={"cudagraph_capture_sizes": GRAPH_SIZES},
            worker_extension_cls=f"{Path(__file__).stem}.Extension",
            **SHARED_CARD if shares_card else {},
        )
        self._llm.collective_rpc("draw_usual_weights")
        (self.card_name,) = self._llm.collective_rpc("card_name")

    def generate(self, prompts: list[list[int]], samplings: list[Sampling]) -> list[Answer]:
        parameters = [
            vllm.SamplingParams(
                max_tokens=sampling.max_tokens,
                temperature=sampling.temperature,
                seed=sampling.seed,
                logprobs=0 if sampling.logprobs else None,
                ignore_eos=True,
                detokenize=False,
            )
            for sampling in samplings
        ]
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = self._llm.generate(inputs, parameters, use_tqdm=False)
        return [answer_of(result.outputs[0]) for result in results]


def answer_of(output: Any) -> Answer:
    pairs = zip(output.token_ids, output.logprobs or (), strict=False)
    return Answer(list(output.token_ids), [top[token].logprob for token, top in pairs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("shape", choices=NAMED_SHAPES)
    add("--out", type=Path, help="save the report as JSON, after every case")
    add("--case", action="append", choices=WIDE, metavar="NAME", help="as for `rooftop bench`")
    add("--repeats", type=int, choices=range(1, 100), metavar="N", help="likewise")
    add("--warm-only", action="store_true", help="only fill the compile caches; shares the card")
    options = parser.parse_args()
    if options.out and not options.out.parent.is_dir():
        parser.error(f"--out {options.out}: there is no folder {options.out.parent}")

    engine = Vllm(options.shape, shares_card=options.warm_only)
    vocabulary = NAMED_SHAPES[options.shape]["vocab_size"]
    timer = Timer(engine.generate, vocabulary, f"{options.shape}-wide", options.repeats)
    if options.warm_only:
        for workload in WIDE.values():
            if not isinstance(workload, Step):  # whose graphs were captured at the start
                timer.warm(workload)
        return
    library = f"vLLM {vllm.__version__}" + ", batch-invariant" * vllm.envs.VLLM_BATCH_INVARIANT
    report = Report(library=library, card={"name": engine.card_name})
    for result in timer.measure({k: w for k, w in WIDE.items() if k in (options.case or WIDE)}):
        print(case_line(result.case), flush=True)
        report.cases.append(result.case)
        if options.out:
            report.save(options.out)


if __name__ == "__main__":
    main()
