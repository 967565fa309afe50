foreach name : ['gate']
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/testing', kwargs: extension)
  py.install_sources(name + '.pyi', subdir: 'cudamem/testing')
endforeach

py.install_sources(
  '__init__.py',
  subdir: 'cudamem/testing',
)
