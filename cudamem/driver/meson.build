foreach name : ['loader']
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/driver', kwargs: extension)
  py.install_sources(name + '.pyi', subdir: 'cudamem/driver')
endforeach

py.install_sources(
  '__init__.py',
  'errors.py',
  subdir: 'cudamem/driver',
)
