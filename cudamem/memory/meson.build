foreach name : [
  'arena',
  'audit',
  'blocks',
  'cache',
  'debug',
  'driver_handles',
  'driver_pool',
  'pages',
  'peers',
  'pinned',
  'pool',
  'reclaim',
  'reservoir',
  'slabs',
  'sleep',
  'stitches',
]
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/memory', kwargs: extension)
  py.install_sources(name + '.pyi', subdir: 'cudamem/memory')
endforeach

py.install_sources(
  '__init__.py',
  'access.py',
  'enums.py',
  'recording.py',
  'stats.py',
  'trace.py',
  'transports.py',
  subdir: 'cudamem/memory',
)
