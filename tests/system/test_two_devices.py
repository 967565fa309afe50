"""Two devices, on the simulator. Each scenario runs in a process of its own."""

import pytest
from support import run_script
from support.two_devices import SCENARIOS


@pytest.mark.sim
def test_a_library_gets_slabs_where_devices_cannot_be_peers():
    script = """
        import ctypes
        from support import rawcuda
        from cudamem.adapters.client import client
        made, cuda = client("cupy").allocate(2**26, device=0), rawcuda.driver()
        size = ctypes.c_size_t()
        cuda.call("cuMemGetAddressRange", 0, ctypes.byref(size), made.ptr)
        print(size.value >= 2**26)
    """
    assert run_script(script, CUDAMEM_SIM_DEVICES=2, CUDAMEM_SIM_PEERS=0) == "True\n"


@pytest.mark.sim
@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name):
    script = f"""
        from support import two_devices
        two_devices.{name}()
        print(cm.testing.races())
    """
    assert run_script(script, CUDAMEM_DRIVER="sim", CUDAMEM_SIM_DEVICES=2) == "[]\n"
