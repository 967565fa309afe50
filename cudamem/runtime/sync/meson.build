foreach name : ['capture', 'capture_probe', 'hazards', 'registry', 'release_queue', 'timeline']
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/runtime/sync', kwargs: extension)
endforeach

py.install_sources(
  '__init__.py',
  'capture_probe.pyi',
  'library_captures.py',
  subdir: 'cudamem/runtime/sync',
)
