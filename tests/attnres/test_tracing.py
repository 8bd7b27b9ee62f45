"""The registered operators, and `torch.compile`."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from rooftop.attnres import AttnRes, attn_res, mix, ops

from .judge import F32, call, gradients, inputs, on_devices, same_bits, stack_of, weights_of

HIDDEN = 1000


@pytest.fixture
def compiled(device):
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    return lambda function: torch.compile(function, fullgraph=True, backend=backend)


@on_devices
def test_opcheck_of_attn_res(device):
    x = inputs(3, HIDDEN, 4, device=device)
    out = torch.empty_like(x.prefix)
    results = torch.library.opcheck(ops.attn_res, (*vars(x).values(), out, 3, 3, 1e-5, 1e-5))
    assert set(results.values()) == {"SUCCESS"}


@on_devices
@pytest.mark.parametrize("stacked", [False, True])
def test_opcheck_of_mix(device, stacked):
    x = inputs(3, HIDDEN, 3, device=device)
    sources = [stack_of(x)] if stacked else [s.clone() for s in stack_of(x)]
    weights = weights_of(x) if stacked else [*weights_of(x)[:2], None]
    arguments = sources, stacked, *weights, 1e-5, 1e-5, 0.5
    backward = torch.library.opcheck(ops.mix_backward, (x.delta, *arguments))
    for leaf in *sources, *weights[:2]:
        leaf.requires_grad_()
    forward = torch.library.opcheck(ops.mix, (*arguments, stacked))
    assert {*forward.values(), *backward.values()} == {"SUCCESS"}


@on_devices
def test_compiled_attn_res_writes_in_place(device, compiled):
    step = compiled(attn_res)
    for tokens, eps in (3, 1e-5), (5, 1e-3), (7, 1e-3):
        x, y = (inputs(tokens, HIDDEN, 5, device=device) for _ in range(2))
        numbers = 3, 3 + (tokens > 3), eps, eps
        assert same_bits(step(*vars(x).values(), *numbers), attn_res(*vars(y).values(), *numbers))
        assert all(map(same_bits, vars(x).values(), vars(y).values()))


@on_devices
@pytest.mark.parametrize("arrange", [list, torch.clone])
def test_compiled_mix_has_the_same_gradients(device, compiled, arrange):
    x = inputs(3, HIDDEN, 3, device=device)
    tensors = stack_of(x), *weights_of(x)
    found = gradients(compiled(lambda s, *weights: mix(arrange(s), *weights)), tensors, x.delta)
    assert all(map(torch.equal, found, gradients(mix, tensors, x.delta)))


@on_devices
def test_compiled_mix_with_every_option(device, compiled):
    x = inputs(3, HIDDEN, 3, device=device, weight_dtype=F32)

    def mixed(stack, query, norm_weight, gain):
        with torch.autocast(device, torch.bfloat16):
            weights = query[None], norm_weight, gain
            return mix(list(stack), *weights, scale=0.5, return_weights=True)

    x.output_norm_weight = x.output_norm_weight.bfloat16()
    leaves = [t.requires_grad_() for t in (stack_of(x), *weights_of(x))]
    found = []
    for out, softmax in compiled(mixed)(*leaves), mixed(*leaves):
        assert not softmax.requires_grad
        found.append([out, softmax, *torch.autograd.grad(out, leaves, x.delta)])
    torch.testing.assert_close(*found)


@on_devices
@pytest.mark.parametrize("training", [False, True])
def test_a_compiled_model(device, compiled, training):
    residuals = AttnRes(64, 2, 1, device=device)
    embeddings = inputs(3, 64, 0, F32, device).prefix

    def model(x):
        stream = residuals(x)
        for _ in range(4):
            stream.add(stream.read().sin())
        return stream.read()

    with torch.set_grad_enabled(training):
        torch.testing.assert_close(compiled(model)(embeddings), model(embeddings))


def test_the_stateless_form_compiles_with_its_checkpoints():
    residuals, embeddings = AttnRes(8, 1, 1), torch.randn(3, 8, requires_grad=True)

    def sublayer(i, *state):
        return residuals.add(state, i, residuals(state, i).sin())

    def model(*state):
        for i in range(2):
            state = checkpoint(sublayer, i, *state, use_reentrant=False)
        return residuals(state, 2).square().sum()

    compiled, leaves = (
        torch.compile(model, fullgraph=True, backend="aot_eager"),
        [embeddings, *residuals.parameters()],
    )
    torch.testing.assert_close(
        *(torch.autograd.grad(f(embeddings), leaves) for f in (compiled, model))
    )


def test_meta_tensors():
    stack, weight = torch.empty(3, 5, 8, device="meta"), torch.empty(8, device="meta")
    assert mix(stack, weight, weight).shape == (5, 8)


def test_export_with_any_number_of_tokens():
    x = inputs(5, 16, 3)

    class Model(torch.nn.Module):
        def forward(self, stack):
            return mix(stack, *weights_of(x))

    free = [{1: torch.export.Dim("tokens")}]
    exported = torch.export.export(Model(), (stack_of(x),), dynamic_shapes=free).module()
    fewer = stack_of(x)[:, :2]
    assert same_bits(exported(fewer), Model()(fewer))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    "transform", [torch.func.functionalize, lambda f: partial(torch.jit.trace, f)]
)
def test_transforms_that_would_miss_the_launch_are_refused(transform):
    x = inputs(3, 16, 3)
    with pytest.raises(RuntimeError, match=r"^mix works under"):
        transform(lambda rows: mix([rows], *weights_of(x)))(x.prefix)
    with pytest.raises(RuntimeError, match=r"^attn_res works under"):
        transform(lambda rows: call(x, out=rows))(x.prefix.clone())
