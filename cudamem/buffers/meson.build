foreach name : [
  'base',
  'copies',
  'device',
  'dlpack',
  'files',
  'fills',
  'footprint',
  'host',
  'interface',
  'items',
  'ledger',
  'managed',
  'operation',
  'pinned',
  'raw',
  'returns',
  'shapes',
  'unpooled',
]
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/buffers', kwargs: extension)
  py.install_sources(name + '.pyi', subdir: 'cudamem/buffers')
endforeach

py.install_sources(
  '__init__.py',
  'flags.py',
  'pickling.py',
  'pointers.py',
  'tensors.py',
  'values.py',
  subdir: 'cudamem/buffers',
)

subdir('sharing')
