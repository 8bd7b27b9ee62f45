"""The two accuracy rules. The judge is transformers in float32 on the same weights."""

import copy

import torch

FLOAT32_LIMIT = 1e-4
BF16_LIMIT = 1.5


def to_dtype(model, dtype):
    """Parameters only: RoPE's frequencies stay float32, as when a checkpoint is loaded."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def errors(logits, truth):
    error = (logits.to(truth) - truth).abs().flatten()
    return error.mean().item(), error.topk(len(error) // 1000).values[-1].item()


def median_token_errors(logits, truth):
    return ((logits.to(truth) - truth).abs().mean(1).median().item(),)


class Judge:
    """With experts, a near-tie flips single tokens in any bf16 run, so the median token counts.

    `separated` says that the routers have no near-ties, and the full rule applies.
    """

    @torch.no_grad()
    def __init__(self, model, ids, in_place=False, separated=False):
        assert len(ids) >= 200
        may_flip = any("experts" in name for name in model.state_dict()) and not separated
        self.errors = median_token_errors if may_flip else errors
        model = model if in_place else copy.deepcopy(model)
        batch = torch.tensor([ids], device=model.device)
        self.truth = to_dtype(model, torch.float32)(batch).logits[0]
        self.allowance = self.errors(to_dtype(model, torch.bfloat16)(batch).logits[0], self.truth)

    def float32_error(self, logits):
        return ((logits.to(self.truth) - self.truth).norm() / self.truth.norm()).item()

    def bf16_ratios(self, logits):
        """Our error over that of transformers in bf16, by each measure that counts."""
        ours = self.errors(logits, self.truth)
        return [mine / theirs for mine, theirs in zip(ours, self.allowance, strict=True)]

    def accepts(self, where, logits):
        if where == "float32":
            return self.float32_error(logits) <= FLOAT32_LIMIT
        return all(ratio <= BF16_LIMIT for ratio in self.bf16_ratios(logits))

    def check(self, where, logits):
        found = f"error {self.float32_error(logits):.2g}, ratios {self.bf16_ratios(logits)}"
        print(found)
        assert self.accepts(where, logits), found
