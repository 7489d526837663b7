import importlib.util
import shutil

import pytest

from ferrule.errors import EPFail
from ferrule.providers.selection import open_provider, require_provider
from gpu import stand_in as emulation
from gpu.support import IS_ON_HARDWARE, unavailable


def require_device(name):
    try:
        open_provider(require_provider(name), {})
    except EPFail as error:
        unavailable(name, error)
    return name


@pytest.fixture(scope="session")
def opencl():
    return require_device("opencl")


@pytest.fixture(scope="session")
def webgpu():
    if importlib.util.find_spec("ferrule_ep_webgpu") is None:
        unavailable("webgpu", "ferrule-ep-webgpu is not installed")
    return require_device("webgpu")


@pytest.fixture(scope="session")
def build_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture(scope="module")
def stand_in(build_folder):
    if importlib.util.find_spec("ferrule_ep_cuda") is None:
        unavailable("cuda", "ferrule-ep-cuda is not installed")
    if shutil.which("g++") is None:
        unavailable("cuda", "the stand-in needs g++")
    with emulation.installed(build_folder) as parts:
        yield parts


@pytest.fixture(scope="module")
def cuda(request):
    if not IS_ON_HARDWARE:
        request.getfixturevalue("stand_in")
    return require_device("cuda")


@pytest.fixture(scope="module", params=["opencl", "cuda", "webgpu"])
def provider(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def training():
    if importlib.util.find_spec("ferrule_ep_training") is None:
        unavailable("training", "ferrule-ep-training is not installed")
