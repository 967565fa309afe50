foreach name : ['client', 'cupy', 'native_client']
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/adapters', kwargs: extension)
endforeach

py.install_sources(
  '__init__.py',
  'client.pyi',
  'cuda_core.py',
  'cupy.pyi',
  'numba.py',
  'registry.py',
  'rmm.py',
  'torch.py',
  'torch_allocator.cpp',
  'torch_build.py',
  subdir: 'cudamem/adapters',
)
