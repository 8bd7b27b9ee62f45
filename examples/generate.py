"""Streams one answer, and then samples three at once. Usage: python generate.py [MODEL]"""

import sys

import rooftop

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
question = [{"role": "user", "content": "Name one planet."}]

with rooftop.Engine.from_pretrained(model) as engine:
    for piece in engine.stream(question, max_tokens=24):
        print(piece.text, end="", flush=True)
    print()

    samplings = [rooftop.Sampling(max_tokens=24, temperature=0.8, seed=seed) for seed in range(3)]
    for completion in engine.generate_batch([question] * 3, samplings):
        print(f"seed {completion.seed}: {completion.text}")
