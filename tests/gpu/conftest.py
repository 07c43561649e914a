import pytest

from tests.support import needs


@pytest.fixture(scope="session")
def torch(gpu):
    module = needs.module("torch")
    if not module.cuda.is_available():
        needs.missing("torch-gpu", "this torch has no GPU")
    return module


@pytest.fixture(scope="session")
def cupy(gpu):
    return needs.module("cupy")


@pytest.fixture(scope="session")
def jax(gpu):
    module = needs.module("jax")
    if module.default_backend() != "gpu":
        needs.missing("jax-gpu", "this JAX has no GPU")
    return module
