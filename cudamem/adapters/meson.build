foreach name : ['accounts', 'client', 'cupy']
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/adapters', kwargs: extension)
  py.install_sources(name + '.pyi', subdir: 'cudamem/adapters')
endforeach

py.install_sources(
  '__init__.py',
  'registry.py',
  subdir: 'cudamem/adapters',
)
