import pytest

from tests.integrations.trainers.common import save_llama


@pytest.fixture(scope="package")
def llama(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="package")
def tied_llama(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)
