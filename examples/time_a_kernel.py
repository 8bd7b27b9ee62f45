"""How far are two ways to add vectors, and a matrix product, from this card's roof?"""

import torch

from rooftop import probes

a, b = torch.randn(2, 1 << 26, device="cuda")
ways = {"fused": lambda: torch.add(a, b, alpha=2), "in two steps": lambda: a + 2 * b}
timings = probes.time(ways, bytes=3 * a.nbytes)

x = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
timings["product"] = probes.time(lambda: x @ x, bytes=3 * x.nbytes, flops=2 * 4096**3)

for name, timing in timings.items():
    share = f"{timing.share_of_roof:.0%} of the {timing.bound} roof"
    print(f"{name}: {timing.median * 1e6:.0f} us, {share}")
