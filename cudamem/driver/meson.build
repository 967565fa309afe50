foreach name : ['loader', 'runtime_lock']
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/driver', kwargs: extension)
endforeach

py.install_sources(
  '__init__.py',
  'errors.py',
  'loader.pyi',
  'runtime_lock.pyi',
  subdir: 'cudamem/driver',
)
