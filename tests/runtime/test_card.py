"""What `Card` makes of the driver's facts and the environment."""

from types import SimpleNamespace

import pytest
import torch

from rooftop.engine.loading import choose_target
from rooftop.moe import plan
from rooftop.probes import limits, memory, setup, suite, tensor
from rooftop.runtime import driver
from rooftop.runtime.card import Card

from ..cards import CARDS, COVERING, H100

FORCED = {"PORTABLE": "1", "SHARED_BYTES": "101376", "BLOCKS": "46"}


@pytest.fixture
def card_of(monkeypatch):
    def make(facts, **settings):
        major, minor = facts.capability
        properties = SimpleNamespace(name="a card", uuid=1, major=major, minor=minor)
        properties.multi_processor_count = facts.multiprocessors
        attributes = {"MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": facts.shared_bytes}
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
        monkeypatch.setattr(Card, "attribute", lambda self, name: attributes.get(name, 1))
        for name in FORCED:
            monkeypatch.setenv(f"ROOFTOP_{name}", settings.get(name, ""))
        return Card(torch.device("cuda", 0))

    return make


@pytest.mark.parametrize("name", CARDS)
def test_the_facts_that_the_tests_compile_for_are_those_of_a_card(name, card_of):
    facts = CARDS[name]
    card = card_of(H100, **FORCED) if name == "portable H100" else card_of(facts)
    assert facts == tuple(getattr(card, field) for field in facts._fields)
    assert card.is_portable == facts.is_portable == (name != "H100")


def test_the_quick_tests_compile_for_every_architecture_and_each_package_for_a_portable_one():
    shares = [[CARDS[name] for name in names] for names in COVERING.values()]
    covered = {card.architecture for share in shares for card in share}
    assert covered >= {"sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120"}
    assert all(any(card.is_portable for card in share) for share in shares)


def test_the_environment_never_raises_a_limit(card_of):
    card = card_of(H100, PORTABLE="0", SHARED_BYTES="999999", BLOCKS="500")
    assert (card.shared_bytes, card.multiprocessors) == (H100.shared_bytes, 132)
    assert (card.name, card.architecture) == ("a card", "sm_90a")


@pytest.mark.parametrize(
    ("name", "value"),
    [("PORTABLE", "yes"), ("SHARED_BYTES", "99"), ("SHARED_BYTES", "99K"), ("BLOCKS", "0")],
)
def test_a_bad_value_is_refused_by_name(name, value, card_of):
    with pytest.raises(ValueError, match=f"ROOFTOP_{name} must be .*, not '{value}'"):
        card_of(H100, **{name: value})


def test_a_restricted_card_has_its_own_name_and_roof_but_the_hardwares_limits(card_of, monkeypatch):
    monkeypatch.setattr(suite, "driver_version", lambda card: "1")
    cards = [card_of(H100), *(card_of(H100, **{name: FORCED[name]}) for name in FORCED)]
    cards.append(card_of(H100, **FORCED))
    assert cards[-1].name == "a card (portable, 46 blocks, 101376 shared bytes)"
    assert len(set(map(suite._cache_entry, cards))) == len(cards)
    assert len({(limits.operation_rate(c, "bf16"), limits.shared_bandwidth(c)) for c in cards}) == 1


def test_a_forced_card_reaches_the_probes_and_the_moe_plan(card_of, monkeypatch):
    card = card_of(H100, **FORCED)
    monkeypatch.setattr(card, "free_bytes", lambda: 8 << 30)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    for module in setup, plan:
        monkeypatch.setattr(module, "shared_card", lambda index: card)
    assert tensor.wgmma_rate().value is memory.bulk_bandwidth().value is None
    assert plan.gpu_of.__wrapped__(card.device) == (True, 46, 101376)


def test_a_card_that_shares_the_hosts_memory_counts_the_page_cache_as_free(
    card_of, monkeypatch, tmp_path
):
    (info := tmp_path / "meminfo").write_text("MemFree:  1000 kB\nMemAvailable:   90000000 kB\n")
    monkeypatch.setattr("rooftop.runtime.card.MEMORY_INFO", info)
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda device: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1024_000, 0))
    card = card_of(H100)
    for is_integrated, free in ((1, 1024 * 90_000_000), (0, 1024_000)):
        monkeypatch.setattr(card, "attribute", {"INTEGRATED": is_integrated}.get)
        assert card.free_bytes() == free


def test_without_the_bindings_a_gpu_gets_the_pytorch_executor_and_the_reason(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    monkeypatch.setattr(driver, "has_bindings", lambda: False)
    assert choose_target("cuda:0") == torch.device("cuda", 0)
    assert "need the package cuda-bindings" in caplog.text
    with pytest.raises(RuntimeError, match="need the package cuda-bindings"):
        driver.api.__wrapped__()
