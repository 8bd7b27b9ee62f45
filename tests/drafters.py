"""Random learned drafters, saved as they are published, and judged by transformers' modules."""

import copy
import json
import random

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn import functional

from .checkpoints import randomise

BLOCK_SIZES = {
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "intermediate_size": 88,
    "rms_norm_eps": 0.05,
    "max_position_embeddings": 2048,
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
    "layer_types": ["full_attention"] * 2,
}
MASK = 300


class Head(torch.nn.Module):
    """Qwen3.5's head is a model of one layer, behind a product and two norms."""

    def __init__(self, target):
        super().__init__()
        config, hidden = copy.deepcopy(target.config), target.config.hidden_size
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        self.target = copy.deepcopy(target)
        self.body = transformers.AutoModel.from_config(config, dtype=torch.float32)
        del self.body.embed_tokens
        self.body.fc = torch.nn.Linear(2 * hidden, hidden, bias=False)
        self.body.pre_fc_norm_embedding = copy.deepcopy(self.body.norm)
        self.body.pre_fc_norm_hidden = copy.deepcopy(self.body.norm)
        randomise(self.body, seed=1)
        self.ids = torch.arange(config.vocab_size)

    def save(self, folder):
        """It goes among the model's own tensors."""
        self.target.save_pretrained(folder)
        own = {f"mtp.{name}": tensor for name, tensor in self.body.state_dict().items()}
        save_file(load_file(file := folder / "model.safetensors") | own, file)
        return folder, "mtp"

    def logits(self, tokens, drafts, shift=0):
        """Returns those that follow the tokens and then these drafts."""
        body, embed = self.body, self.target.get_input_embeddings()
        outputs = self.target.model(torch.tensor([tokens])).last_hidden_state[0]
        outputs = outputs[shift : len(tokens) - 1 + shift]
        for count in range(len(drafts) + 1):
            embedded = embed(torch.tensor([*tokens[1:], *drafts[:count]]))
            pairs = body.pre_fc_norm_embedding(embedded), body.pre_fc_norm_hidden(outputs)
            own = body(inputs_embeds=body.fc(torch.cat(pairs, 1))[None]).last_hidden_state[0]
            outputs = torch.cat([outputs, own[-1:]])
        return self.target.lm_head(outputs[-1])


class Block(torch.nn.Module):
    """`layout` is z-lab's, DeepSpec's or that of speculators, which here has its own vocabulary."""

    def __init__(self, target, layout, taps, rows, markov_rank=0, **sizes):
        super().__init__()
        hidden, vocabulary = target.config.hidden_size, target.config.vocab_size
        self.target, self.layout, self.taps, self.rows = copy.deepcopy(target), layout, taps, rows
        self.sizes = BLOCK_SIZES | {"hidden_size": hidden, "vocab_size": vocabulary} | sizes
        self.first_guess, self.markov_rank = int(layout == "z-lab"), markov_rank
        config = transformers.MuseGlimmerAssistantConfig(
            **copy.deepcopy(self.sizes),
            target_layer_ids=taps,
            bos_token_id=0,
            eos_token_id=1,
            pad_token_id=None,
        )
        body = self.body = transformers.MuseGlimmerAssistantModel(config).eval()
        self.ids = torch.arange(vocabulary)
        if layout == "speculators":
            self.ids = self.ids[self.ids % 7 > 0]
            body.embed_tokens = torch.nn.Embedding(vocabulary, hidden)
            body.lm_head = torch.nn.Linear(hidden, len(self.ids), bias=False)
        if markov_rank:
            body.markov_head = torch.nn.Module()
            body.markov_head.markov_w1 = torch.nn.Embedding(vocabulary, markov_rank)
            body.markov_head.markov_w2 = torch.nn.Linear(markov_rank, len(self.ids), bias=False)
        randomise(body, seed=2)
        if markov_rank:
            body.markov_head.markov_w1.weight *= 4

    def config(self):
        sizes, layers = self.sizes | {"model_type": "qwen3"}, [tap - 1 for tap in self.taps]
        common = {"block_size": self.rows, "markov_rank": self.markov_rank}
        if self.layout == "speculators":
            own = {"aux_hidden_state_layer_ids": self.taps, "draft_vocab_size": len(self.ids)}
            kind = {"speculators_model_type": "dspark", "mask_token_id": MASK}
            return common | own | kind | {"transformer_layer_config": sizes}
        own = {"target_layer_ids": layers, "mask_token_id": MASK}
        flat = sizes | common | {"num_target_layers": self.target.config.num_hidden_layers}
        if self.layout == "z-lab":
            return flat | {"architectures": ["DFlashDraftModel"], "dflash_config": own}
        return flat | own | {"architectures": ["Qwen3DSparkModel"]}

    def save(self, folder):
        tensors = {
            name.replace("encoder.", "").replace(
                "output_norm_enc", "hidden_norm"
            ): tensor.bfloat16()
            for name, tensor in self.body.state_dict().items()
        }
        if self.layout == "speculators":
            tensors["d2t"] = self.ids - torch.arange(len(self.ids))
            tensors["t2d"] = torch.isin(torch.arange(self.sizes["vocab_size"]), self.ids)
            tensors["confidence_head.proj.bias"] = torch.zeros(1)
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.config()))
        return self.target, folder

    def taps_of(self, tokens, shift=0):
        states = self.target.model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        return torch.cat([states[tap + shift] for tap in self.taps], 2)

    def learn(self, tokens, first, steps):
        """Fits the blocks that start at `first` and later, so that it knows this text by heart."""
        taps, anchors = self.taps_of(tokens).detach(), range(first, len(tokens) - self.rows)
        optimiser = torch.optim.Adam(self.body.requires_grad_().parameters(), 2e-3)
        for at in random.Random(0).choices(anchors, k=steps):
            logits = self.block_logits(tokens[: at + 1], taps=taps)[self.first_guess :]
            optimiser.zero_grad()
            functional.cross_entropy(
                logits, torch.tensor(tokens[at + 1 :][: len(logits)])
            ).backward()
            optimiser.step()
        for parameter in self.body.requires_grad_(False).parameters():
            parameter.copy_(parameter.bfloat16())

    def block_logits(self, tokens, tap_shift=0, position_shift=0, taps=None):
        body, known = self.body, len(tokens) - 1
        context = (self.taps_of(tokens, tap_shift) if taps is None else taps)[:, :known]
        table = getattr(body, "embed_tokens", self.target.get_input_embeddings())
        embedded = table(torch.tensor([[tokens[-1], *[MASK] * (self.rows - 1)]]))
        positions = torch.arange(known + self.rows)
        behind = positions[known:, None] - positions
        in_window = (behind >= 0) & (behind < self.sizes.get("sliding_window", 1))
        hidden = torch.zeros(behind.shape).masked_fill(~in_window, -torch.inf).to(embedded)
        masks = {"full_attention": None, "sliding_attention": hidden[None, None]}
        positions[known:] += position_shift
        outputs = body(embedded, context, masks, positions[None]).last_hidden_state[0]
        return getattr(body, "lm_head", self.target.lm_head)(outputs)

    def logits(self, tokens, drafts):
        """Returns those that follow the tokens and then these drafts."""
        logits = self.block_logits(tokens)[self.first_guess + len(drafts)]
        if not self.markov_rank:
            return logits
        markov = self.body.markov_head
        return logits + functional.linear(
            markov.markov_w1.weight[[*tokens, *drafts][-1]], markov.markov_w2.weight
        )
