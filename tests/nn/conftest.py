import pytest

from tests.support import needs


@pytest.fixture(params=["cpu", "cuda"])
def home(request, torch):
    if request.param == "cuda" and not torch.cuda.is_available():
        needs.missing("torch-gpu", "this torch has no GPU")
    request.getfixturevalue("cpu" if request.param == "cpu" else "gpu")
    torch.manual_seed(0)
    return request.param
