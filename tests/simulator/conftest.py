import pytest

from tests.simulator.rig import Rig


@pytest.fixture
def rig(request):
    """Two H100s on r615, unless the test is parametrised indirectly with other options."""
    with Rig(**getattr(request, "param", {})) as rig:
        yield rig


@pytest.fixture
def nvml(rig):
    return rig.nvml()


@pytest.fixture
def handle(nvml):
    return nvml.nvmlDeviceGetHandleByIndex(0)
