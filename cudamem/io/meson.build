foreach name : ['arrays', 'descriptors']
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/io', kwargs: extension)
endforeach

py.install_sources(
  '__init__.py',
  'arrays.pyi',
  'atomic.py',
  'checkpoints.py',
  'contents.py',
  'descriptors.pyi',
  'outputs.py',
  'paths.py',
  subdir: 'cudamem/io',
)

subdir('formats')
