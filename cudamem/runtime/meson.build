foreach name : [
  'device',
  'event',
  'handles',
  'pinning',
  'spare_streams',
  'stream',
  'threads',
  'upcalls',
]
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/runtime', kwargs: extension)
endforeach

py.install_sources(
  '__init__.py',
  'cgroups.py',
  'device.pyi',
  'enums.py',
  'event.pyi',
  'event_handle.py',
  'host.py',
  'options.py',
  'properties.py',
  'spare_streams.pyi',
  'stream.pyi',
  'suffixes.py',
  'threads.pyi',
  subdir: 'cudamem/runtime',
)

subdir('callbacks')
subdir('sync')
