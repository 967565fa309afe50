foreach name : ['host_functions', 'poller']
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/runtime/callbacks', kwargs: extension)
endforeach

py.install_sources(
  '__init__.py',
  'completion.py',
  'dispatch.py',
  'futures.py',
  'host_functions.pyi',
  'poller.pyi',
  'shutdown.py',
  subdir: 'cudamem/runtime/callbacks',
)
