foreach name : ['arguments', 'code', 'config', 'function', 'graph', 'module']
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/kernels', kwargs: extension)
endforeach

py.install_sources(
  '__init__.py',
  'code.pyi',
  'compiler.py',
  'config.pyi',
  'enums.py',
  'function.pyi',
  'graph.pyi',
  'images.py',
  'module.pyi',
  'names.py',
  subdir: 'cudamem/kernels',
)
