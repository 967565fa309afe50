foreach name : [
  'capture',
  'capture_guard',
  'deferred',
  'device',
  'event',
  'handles',
  'hostcalls',
  'queries',
  'recycling',
  'registry',
  'reset',
  'stream',
  'threads',
  'timeline',
  'watcher',
  'witness',
  'workers',
]
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/runtime', kwargs: extension)
  py.install_sources(name + '.pyi', subdir: 'cudamem/runtime')
endforeach

py.install_sources(
  '__init__.py',
  'cgroups.py',
  'completion.py',
  'dispatch.py',
  'enums.py',
  'event_handle.py',
  'futures.py',
  'host.py',
  'library_captures.py',
  'options.py',
  'properties.py',
  'shutdown.py',
  'suffixes.py',
  subdir: 'cudamem/runtime',
)
