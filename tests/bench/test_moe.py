import pytest
import torch
from rich.console import Console

from rooftop.bench import moe, tables
from rooftop.bench.cases import Case

SMALL = moe.Shape(tokens=96, hidden=64, width=32, experts=4, top_k=2)


def test_both_sides_of_every_contest_agree_and_we_save_under_half():
    torch.manual_seed(0)
    contests = list(moe._layer_and_products(SMALL, torch.device("cpu")))
    for contest in contests:
        moe.check(contest.name, contest.ours(), contest.theirs())
    (saved,) = (contest.saved_bytes for contest in contests if contest.saved_bytes)
    assert 96 * 2 * 64 * 2 < saved["ours"] < saved["torch layer"] / 2


def test_the_check_sees_one_wrong_row_or_integer():
    right = torch.ones(1000, 8)
    for wrong in (0.9, torch.nan):
        with pytest.raises(RuntimeError, match="forward: result 0 differs"):
            moe.check("forward", [right.index_fill(0, torch.tensor(7), wrong)], [right])
    with pytest.raises(RuntimeError, match="differs"):
        moe.check("routing", [torch.tensor([1000])], [torch.tensor([1001])])


def test_the_table_shows_the_memory_that_is_saved(capsys):
    times = {"seconds": 1.0, "spread": 0.0, "baselines": {}, "share_of_roof": None}
    case = Case(group="g", name="step", **times, saved_bytes={"ours": 2**20, "torch": 2**22})
    Console(width=100).print(tables.case_table([case], "card"))
    assert "1 MiB torch 4 MiB 25% of it" in " ".join(capsys.readouterr().out.split())


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::rooftop.probes.TimingWarning")
def test_routing_is_timed_beside_its_baseline():
    cases = moe.run("moe-routing", torch.device("cuda", 0), baselines=True)
    assert [0 < case.seconds < 1 and list(case.baselines) for case in cases] == [["torch"]] * 2
