foreach name : ['client', 'cupy_memory', 'native_client']
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/adapters', kwargs: extension)
endforeach

py.install_sources(
  '__init__.py',
  'client.pyi',
  'cuda_core.py',
  'cupy.py',
  'cupy_memory.pyi',
  'numba.py',
  'numba_cuda_mlir.py',
  'numba_plugin.py',
  'registry.py',
  'rmm.py',
  'torch.py',
  'torch_allocator.cpp',
  'torch_build.py',
  subdir: 'cudamem/adapters',
)
