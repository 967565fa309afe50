foreach name : ['gate']
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/testing', kwargs: extension)
endforeach

py.install_sources(
  '__init__.py',
  'gate.pyi',
  subdir: 'cudamem/testing',
)
