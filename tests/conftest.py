import os
import shutil

import pytest
import torch
from huggingface_hub import snapshot_download
from hypothesis import settings

from rooftop.runtime.card import OLDEST

from .checkpoints import SMOLLM, SMOLLM_COMMIT, byte_tokenizer, model_of
from .hub import Hub

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    is_large = item.get_closest_marker("large")
    if is_large or item.get_closest_marker("gpu"):
        if not torch.cuda.is_available() or torch.cuda.get_device_capability() < OLDEST:
            pytest.skip("needs a GPU of compute capability 8.0 or newer")
        if is_large and torch.cuda.get_device_properties().total_memory < 75e9:
            pytest.skip("needs 80 GB of GPU memory")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except RuntimeError as error:
        if "cannot compile for sm_1" in str(error):  # NVRTC knows Blackwell from 12.8 on
            pytest.skip(str(error))
        raise


@pytest.fixture(scope="session")
def smollm():
    """Gives its folder: the one that ROOFTOP_TEST_MODEL names, on a machine without a network."""
    files = ["*config.json", "model.safetensors", "tokenizer.json", "special_tokens_map.json"]
    return os.environ.get("ROOFTOP_TEST_MODEL") or snapshot_download(
        SMOLLM, revision=SMOLLM_COMMIT, allow_patterns=files
    )


@pytest.fixture(scope="session")
def saved_llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    model_of("llama3").save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def folder(saved_llama, tmp_path):
    """A checkpoint with a tokenizer, which the test may change."""
    return shutil.copytree(saved_llama, tmp_path / "checkpoint")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """An empty hub on loopback, with an empty cache."""
    server = Hub(monkeypatch, tmp_path / "hub-cache")
    yield server
    server.go_down()
