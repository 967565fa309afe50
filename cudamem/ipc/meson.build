foreach name : ['exports', 'external', 'mappings']
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/ipc', kwargs: extension)
endforeach

py.install_sources(
  '__init__.py',
  'exports.pyi',
  'external.pyi',
  'handle.py',
  'imports.py',
  'links.py',
  'mappings.pyi',
  'server.py',
  'wire.py',
  subdir: 'cudamem/ipc',
)
