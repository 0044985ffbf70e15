import pytest
from server.served import save_llama


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("model"))
