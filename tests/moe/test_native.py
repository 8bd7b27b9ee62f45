import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rooftop.moe import native
from rooftop.moe.dispatch import implementation

from .judge import LAYOUTS, assert_as_close, spaced

INTEGERS = [torch.int16, torch.int32, torch.int64]
MODES = {"plain": (False, False), "trans_b": (False, True), "trans_a": (True, False)}


def any_integers(shape, dtype, device):
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max, shape, dtype=dtype).to(device)


def sorted_by(x, end_bit):
    outputs = spaced(torch.zeros_like(x)), torch.empty_like(x)
    native.sort(x, end_bit, *outputs)
    return [output.tolist() for output in outputs]


def test_cumsum_example(target):
    x = target.tensor([[2, 0, 3, 1]], torch.int32)
    out = torch.empty_like(x)
    native.inclusive_cumsum(x, 1, out)
    assert out.tolist() == [[2, 2, 5, 6]]
    native.exclusive_cumsum(x, 1, out)
    assert out.tolist() == [[0, 2, 2, 5]]


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_cumsum_wraps_and_takes_any_strides(target, dtype):
    x = spaced(any_integers((3, 2500), dtype, target.device))
    out, expected = spaced(x), x.cumsum(1).to(dtype)
    native.inclusive_cumsum(x, 1, out)
    assert torch.equal(out, expected)
    native.exclusive_cumsum(x, 1, out)
    assert torch.equal(out, expected - x)


def test_histogram_example(target):
    counts = native.histogram(target.tensor([0, 2, 2, 4, -1], torch.int32), 4)
    assert (counts.tolist(), counts.dtype) == ([1, 0, 2, 0], torch.int32)


@pytest.mark.parametrize(
    ("dtype", "bins"), [(torch.int16, 128), (torch.int32, 256), (torch.int64, 1024)], ids=str
)
def test_histogram_of_rows(target, dtype, bins):
    x = torch.randint(-3, bins + 3, (3, 2100), dtype=dtype)
    x[0, 0] = torch.iinfo(dtype).min + 1  # is 1 if cut to fewer bits
    expected = (x[..., None] == torch.arange(bins)).sum(1)
    assert native.histogram(spaced(x.to(target.device)), bins).tolist() == expected.tolist()


def test_sort_examples(target):
    x = target.tensor([5, 2, 1, 6], torch.int32)
    assert sorted_by(x, 2) == [[5, 1, 2, 6], [0, 2, 1, 3]]
    assert sorted_by(x, 32) == [[1, 2, 5, 6], [2, 1, 0, 3]]
    assert sorted_by(x[:0], 32) == [[], []]


@pytest.mark.parametrize(
    ("dtype", "end_bit", "length"),
    [
        (torch.int16, 16, 40),
        (torch.int16, 15, 40),
        (torch.int64, 64, 20),
        (torch.int64, 63, 20),
        (torch.int32, 0, 5),
        (torch.int32, 3, 1100),
    ],
    ids=str,
)
def test_sort_is_stable_and_signed_only_at_full_width(target, dtype, end_bit, length):
    x = any_integers([length], dtype, target.device)
    x[::3] = x[1].item()
    values = x.tolist()
    keys = values if end_bit == 8 * x.itemsize else [value % 2**end_bit for value in values]
    order = sorted(range(length), key=keys.__getitem__)
    assert sorted_by(x, end_bit) == [[values[i] for i in order], order]


@pytest.mark.parametrize(("dtype", "length"), [(torch.int16, 32768), (torch.int32, 70001)], ids=str)
def test_a_long_sort(native_target, dtype, length):
    x = any_integers([length], dtype, native_target.device)
    assert sorted_by(x, 8 * x.itemsize) == [part.tolist() for part in x.sort(stable=True)]


def test_indices_example_and_rows_of_no_expert(target):
    out = target.tensor([-1] * 8, torch.int16)
    native.indices(target.tensor([128, 128, 384], torch.int32), 128, 4, 2, out)
    assert out.tolist() == [0, 1, 4, 5, 4, 5, -1, -1]


def test_indices_wrap(target):
    counts = torch.randint(2, [300])
    counts[-1] = 1
    columns = counts.nonzero() * 112 + torch.arange(112)
    out = target.tensor([0] * columns.numel(), torch.int16)
    native.indices(
        (counts.cumsum(0) * 128).to(target.device, torch.int32), 128, *columns.shape, out
    )
    assert out.tolist() == columns.flatten().short().tolist()
    assert out[-1] < 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.int16, torch.int32], ids=str)
def test_replicate_example_and_columns_of_no_bin(target, dtype):
    out = target.tensor([[1] * 6], dtype)
    bins = target.tensor([2, 2, 5], torch.int32)
    native.replicate_forward(target.tensor([[7, 8, 9]], dtype), bins, out)
    assert out.tolist() == [[7, 7, 9, 9, 9, 1]]


def test_replicate_backward_example(target):
    out = target.tensor([[1] * 3], torch.float16)
    grad = target.tensor([[1, 2, 3, 4, 5]], torch.float16)
    native.replicate_backward(grad, target.tensor([2, 2, 5], torch.int32), out)
    assert out.tolist() == [[3, 0, 12]]


def test_replicate_takes_any_strides_and_adds_in_float32(target):
    sizes = target.tensor([0, 3000, 0, 0, 7, 1, 0], torch.int64)
    bins = spaced(sizes.cumsum(0).int())
    x = spaced(torch.randint(1, 8, (2, 7)).to(target.device, target.half))
    wide, narrow = spaced(x.new_zeros(2, 3008)), spaced(x)
    native.replicate_forward(x, bins, wide)
    assert torch.equal(wide, x.repeat_interleave(sizes, 1))
    native.replicate_backward(wide, bins, narrow)
    assert torch.equal(narrow, (x.float() * sizes).to(x.dtype))


def test_gmm_examples(target):
    a = target.tensor([[1, 2], [3, 4], [5, 6]], target.half)
    b = target.tensor([[[1, 0], [0, 1]], [[9, 9], [9, 9]], [[0, 1], [0, 0]]], target.half)
    sizes, c = torch.tensor([1, 0, 2]), torch.empty_like(a)
    native.gmm(a, b, c, sizes, False, False)
    assert c.tolist() == [[1, 2], [0, 3], [0, 5]]
    native.gmm(a, b, c, sizes, False, True)
    assert c.tolist() == [[1, 2], [4, 0], [6, 0]]
    c = a.new_ones(3, 2, 1)
    native.gmm(a, a.new_ones(3, 1), c, sizes, True, False)
    assert c.tolist() == [[[1], [2]], [[0], [0]], [[8], [10]]]


def check_gmm(device, dtype, mode, sizes, depth, width, layout=torch.clone):
    """Three spare rows of NaN follow the groups, and must be neither read nor written."""
    used, groups = sum(sizes), len(sizes)
    shapes = {
        "plain": [(groups, depth, width), (used + 3, width)],
        "trans_b": [(groups, width, depth), (used + 3, width)],
        "trans_a": [(used + 3, width), (groups, depth, width)],
    }
    a, b, c = (
        layout(torch.randn(shape, device=device).to(dtype))
        for shape in [(used + 3, depth), *shapes[mode]]
    )
    a[used:], c[:] = torch.nan, torch.nan
    if mode == "trans_a":
        b[used:] = torch.nan
    native.gmm(a, b, c, torch.tensor(sizes, device=device), *MODES[mode])

    def loop(a, b):
        if mode == "trans_a":
            pairs = zip(a[:used].split(sizes), b[:used].split(sizes), strict=True)
            return torch.stack([left.T @ right for left, right in pairs])
        pairs = zip(a[:used].split(sizes), b.mT if mode == "trans_b" else b, strict=True)
        return torch.cat([left @ right for left, right in pairs])

    if mode == "trans_a":
        assert not c[torch.tensor(sizes) == 0].any()
    else:
        assert c[used:].isnan().all()
        c = c[:used]
    assert_as_close(c, loop(a, b), loop(a.double(), b.double()))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("sizes", [[3, 0, 17], [70, 0, 1], [0, 385, 0, 64]], ids=str)
def test_gmm_with_each_size_of_tile(target, mode, sizes):
    check_gmm(target.device, target.half, mode, sizes, 144, 272)


@pytest.mark.parametrize("mode", MODES)
def test_gmm_in_float32_is_not_tf32(target, mode):
    check_gmm(target.device, torch.float32, mode, [70, 0, 9], 48, 80)


def test_gmm_with_more_groups_than_a_program_scans_at_once(target):
    check_gmm(target.device, target.half, "plain", [2] + [0] * 290 + [17, 0, 1], 16, 16)


@settings(max_examples=12)
@given(
    mode=st.sampled_from(list(MODES)),
    sizes=st.lists(st.integers(0, 70), min_size=1, max_size=4),
    depth=st.integers(1, 40),
    width=st.integers(1, 70),
    layout=st.sampled_from(list(LAYOUTS)),
)
def test_gmm_takes_any_shape_and_strides(target, mode, sizes, depth, width, layout):
    check_gmm(target.device, target.half, mode, sizes, depth, width, LAYOUTS[layout])


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_gmm_with_skewed_groups(mode):
    check_gmm("cuda", torch.bfloat16, mode, [219, 2246, 5, 8103, 1, 1117, 4693, 0], 1024, 3584)


def test_sizes_that_the_host_cannot_see_are_clamped(target):
    sizes = target.tensor([-4, 3, 2**62, 2**62, 5], torch.int64)
    assert implementation(sizes).offsets_of(sizes, 10).tolist() == [0, 0, 3, 10, 10, 10]


@pytest.mark.gpu
def test_bins_on_the_gpu_that_run_past_the_end_stop_there():
    bins = torch.tensor([2, 10**9], dtype=torch.int32, device="cuda")
    x, memory = torch.tensor([[1.0, 2.0]], device="cuda"), torch.full((1, 8), 9.0, device="cuda")
    native.replicate_forward(x, bins, memory[:, :4])
    assert memory.tolist() == [[1, 1, 2, 2, 9, 9, 9, 9]]
    native.replicate_backward(memory[:, :4], bins, x)
    assert x.tolist() == [[2, 4]]


def good_arguments(device="cpu"):
    def ints(*shape, dtype=torch.int32):
        return torch.randint(4, shape, dtype=dtype, device=device)

    def floats(*shape):
        return torch.randn(shape, device=device)

    bins = torch.tensor([2, 2, 5], dtype=torch.int32, device=device)
    blocks = {"block_size": 1, "output_block_rows": 5, "output_block_columns": 2}
    modes = {"batch_sizes": torch.tensor([2, 3]), "trans_a": False, "trans_b": False}
    return {
        "inclusive_cumsum": {"x": ints(2, 5), "dim": 1, "out": ints(2, 5)},
        "exclusive_cumsum": {"x": ints(2, 5), "dim": 1, "out": ints(2, 5)},
        "histogram": {"x": ints(5), "num_bins": 4},
        "sort": {"x": ints(5), "end_bit": 2, "x_out": ints(5), "iota_out": ints(5)},
        "indices": {"padded_bins": bins, **blocks, "out": ints(10, dtype=torch.int16)},
        "replicate_forward": {"x": floats(2, 3), "bins": bins, "out": floats(2, 5)},
        "replicate_backward": {"grad": floats(2, 5), "bins": bins, "out": floats(2, 3)},
        "gmm": {"a": floats(5, 3), "b": floats(2, 3, 4), "c": floats(5, 4), **modes},
    }


@pytest.mark.parametrize("name", native.__all__)
def test_opcheck(native_target, name):
    arguments = tuple(good_arguments(native_target.device)[name].values())
    report = torch.library.opcheck(getattr(torch.ops.rooftop, name).default, arguments)
    assert set(report.values()) == {"SUCCESS"}


def test_schemas_mark_the_outputs_and_nothing_else():
    for name in native.__all__:
        arguments = getattr(torch.ops.rooftop, name).default._schema.arguments
        written = {a.name for a in arguments if a.alias_info and a.alias_info.is_write}
        assert written == {a.name for a in arguments} & {"out", "x_out", "iota_out", "c"}


OUTPUTS = {name: "out" for name in native.__all__ if name != "histogram"}
OUTPUTS |= {"sort": "x_out", "gmm": "c"}


@pytest.mark.parametrize(("name", "output"), OUTPUTS.items())
def test_the_output_is_returned_and_autograd_learns_of_the_write(target, name, output):
    arguments = good_arguments(target.device)[name]
    out, version = arguments[output], arguments[output]._version
    assert getattr(native, name)(**arguments) is out
    assert out._version > version
    with torch.inference_mode():
        arguments[output] = torch.zeros_like(out)
        assert torch.equal(getattr(native, name)(*arguments.values()), out)


def test_a_product_of_parameters_joins_no_graph():
    arguments = good_arguments()["gmm"]
    arguments["b"].requires_grad_()
    assert not native.gmm(**arguments).requires_grad


def test_writers_compile_as_one_graph():
    def run(ids):
        values = native.sort(ids, 2, torch.empty_like(ids), iota_out=torch.empty_like(ids))
        return native.inclusive_cumsum(values[None], 1, out=torch.empty_like(ids)[None])

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    assert compiled(torch.tensor([3, 1, 2])).tolist() == [[1, 3, 6]]


@pytest.mark.parametrize(("name", "output"), [*OUTPUTS.items(), ("sort", "iota_out")])
def test_an_output_that_overlaps_anything_is_refused(name, output):
    good = good_arguments()[name]
    out = good[output]
    with pytest.raises(RuntimeError, match=f"{output} must not have elements that share memory"):
        getattr(native, name)(**good | {output: out[..., :1].expand_as(out)})
    for other in good.keys() - {output, "batch_sizes", "iota_out"}:
        if isinstance(tensor := good[other], torch.Tensor):
            memory = torch.zeros(256, dtype=torch.uint8)
            views = {
                other: memory[: tensor.nbytes].view(tensor.dtype).view_as(tensor).copy_(tensor),
                output: memory[4 : 4 + out.nbytes].view(out.dtype).view_as(out),
            }
            with pytest.raises(RuntimeError, match=f"{output} must not share memory with {other}"):
                getattr(native, name)(**good | views)


def test_sums_in_place_and_outputs_between_the_inputs(target):
    x = target.tensor([[2, 0, 3, 1]], torch.int32)
    assert native.exclusive_cumsum(x, 1, x).tolist() == [[0, 2, 2, 5]]
    memory = target.tensor([[1, 2, 0, 0], [3, 4, 0, 0]], target.half)
    b = memory.new_ones(1, 2, 2)
    native.gmm(memory[:, :2], b, memory[:, 2:], torch.tensor([2]), False, False)
    assert memory.tolist() == [[1, 2, 3, 3], [3, 4, 7, 7]]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("sizes", "depth", "width"), [([2, 1], 0, 3), ([2], 3, 0), ([0], 2, 3)])
def test_gmm_of_nothing(target, mode, sizes, depth, width):
    check_gmm(target.device, target.half, mode, sizes, depth, width)


def test_empty_integers(target):
    none, some = target.tensor([[]], torch.int32), target.tensor([1], torch.int32)
    assert native.histogram(none, 2).tolist() == [[0, 0]]
    assert native.histogram(some, 0).tolist() == []
    assert native.inclusive_cumsum(none, 1, none.clone()).tolist() == [[]]
    assert native.replicate_forward(none, none[0], some[None]).tolist() == [[1]]


@pytest.mark.gpu
def test_sizes_on_the_cpu_are_refused_in_a_graph():
    arguments = good_arguments("cuda")["gmm"]
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        arguments["c"].zero_()  # an empty graph warns
        with pytest.raises(RuntimeError, match="batch_sizes must be on the GPU"):
            native.gmm(**arguments)


LONG = torch.zeros(32769, dtype=torch.int16)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("inclusive_cumsum", {"dim": 0}, "dim must be 1"),
        ("inclusive_cumsum", {"x": torch.zeros(2, 5)}, "x must be torch.int16 or"),
        ("exclusive_cumsum", {"out": torch.zeros(2, 4).int()}, r"out must have the shape \[2, 5\]"),
        ("histogram", {"x": torch.zeros(1, 1, 1).int()}, "x must have the shape"),
        ("histogram", {"num_bins": -1}, "num_bins must be from 0"),
        ("histogram", {"x": LONG[:1].expand(2**31)}, "the length of x must be from 0"),
        ("sort", {"end_bit": 33}, "end_bit must be from 0 to 32"),
        ("sort", {"iota_out": torch.zeros(5).long()}, "iota_out must be torch.int32"),
        ("sort", {"x": LONG, "x_out": LONG + 0, "iota_out": LONG + 0}, "length of x.* 32768"),
        ("indices", {"output_block_rows": 6}, r"out must have the shape \[12\]"),
        ("indices", {"block_size": 0}, "block_size must be from 1"),
        ("indices", {"padded_bins": torch.tensor([2, 6]).int()}, "padded_bins end at 6, but"),
        ("indices", {"padded_bins": torch.tensor([-1, 5]).int()}, "padded_bins must be running"),
        ("replicate_forward", {"out": torch.zeros(2, 4)}, "bins end at 5, but out has 4"),
        ("replicate_backward", {"bins": torch.tensor([3, 2, 5]).int()}, "bins must be running"),
        ("gmm", {"trans_a": True, "trans_b": True}, "trans_a and trans_b"),
        ("gmm", {"batch_sizes": torch.tensor([2, 4])}, "batch_sizes add up to 6, but a has 5"),
        ("gmm", {"batch_sizes": torch.tensor([-1, 4])}, "batch_sizes must not be negative"),
        ("gmm", {"batch_sizes": torch.tensor([5])}, r"b must have the shape \[1, 3, width\]"),
        ("gmm", {"c": torch.zeros(5, 4).half()}, "c must be torch.float32"),
    ],
)
def test_errors_name_the_argument(name, change, message):
    with pytest.raises(RuntimeError, match=message):
        getattr(native, name)(**good_arguments()[name] | change)
