foreach name : [
  'base',
  'copies',
  'device',
  'files',
  'fills',
  'graph_access',
  'host',
  'items',
  'managed',
  'operation',
  'pinned',
  'raw',
]
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/buffers', kwargs: extension)
endforeach

py.install_sources(
  '__init__.py',
  'base.pyi',
  'device.pyi',
  'files.pyi',
  'flags.py',
  'graph_access.pyi',
  'host.pyi',
  'items.pyi',
  'managed.pyi',
  'pickling.py',
  'pinned.pyi',
  'pointers.py',
  'raw.pyi',
  'values.py',
  subdir: 'cudamem/buffers',
)

subdir('interop')
