import pytest
import torch

pytest.importorskip("bitsandbytes")


@pytest.fixture(autouse=True)
def _kernels_are_not_compiled():
    """bitsandbytes compiles its pure-torch kernels for each shape, which takes minutes."""
    with torch._dynamo.config.patch(disable=True):
        yield


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.integrations.trainers.common import save_llama
    from tests.quantized.jobs import SIZES

    return save_llama(tmp_path_factory.mktemp("llama"), **SIZES)
