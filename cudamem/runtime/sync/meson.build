foreach name : ['capture', 'capture_probe', 'hazards', 'registry', 'release_queue', 'timeline']
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/runtime/sync', kwargs: extension)
endforeach

py.install_sources(
  '__init__.py',
  'capture_probe.pyi',
  'library_captures.py',
  'release_queue.pyi',
  subdir: 'cudamem/runtime/sync',
)
