foreach name : [
  'client', 'cupy_copies', 'cupy_memory', 'native_client', 'native_pinned', 'numba_copies',
  'routing', 'torch_support',
]
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/adapters', kwargs: extension)
endforeach

py.install_sources(
  '__init__.py',
  'client.pyi',
  'cuda_core.py',
  'cupy.py',
  'cupy_copies.pyi',
  'cupy_memory.pyi',
  'dcp.py',
  'numba.py',
  'numba_copies.pyi',
  'numba_cuda_mlir.py',
  'numba_plugin.py',
  'registry.py',
  'rmm.py',
  'routing.pyi',
  'torch.py',
  'torch_build.py',
  'torch_holders.py',
  'torch_library.py',
  'torch_random_state.py',
  'torch_sharing.py',
  'torch_support.pyi',
  subdir: 'cudamem/adapters',
)

# Compiled on the user's machine, against their PyTorch.
py.install_sources(
  'torch_shim/allocator.cpp',
  'torch_shim/blocks.hpp',
  'torch_shim/common.hpp',
  'torch_shim/copies.cpp',
  'torch_shim/forwarder.hpp',
  'torch_shim/history.hpp',
  'torch_shim/ledger.hpp',
  'torch_shim/pinned.hpp',
  'torch_shim/private_pools.hpp',
  'torch_shim/segments.hpp',
  'torch_shim/sharing.hpp',
  'torch_shim/snapshot.hpp',
  'torch_shim/support.h',
  subdir: 'cudamem/adapters/torch_shim',
)
