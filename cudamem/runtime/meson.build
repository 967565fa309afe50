foreach name : [
  'capture',
  'deferred',
  'device',
  'event',
  'stream',
  'timeline',
  'witness',
  'workers',
]
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/runtime', kwargs: extension)
  py.install_sources(name + '.pyi', subdir: 'cudamem/runtime')
endforeach

py.install_sources(
  '__init__.py',
  'enums.py',
  'host.py',
  'options.py',
  subdir: 'cudamem/runtime',
)
