import pytest
from backends.vulkan.conftest import driver  # noqa: F401


@pytest.fixture
def replicas(request):
    if "vulkan" in request.param:
        request.getfixturevalue("driver")
    return request.param
