foreach name : ['arrays', 'descriptors']
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/io', kwargs: extension)
endforeach

py.install_sources(
  '__init__.py',
  'arrays.pyi',
  'atomic.py',
  'contents.py',
  'descriptors.pyi',
  'loading.py',
  'outputs.py',
  'paths.py',
  'saving.py',
  'trees.py',
  subdir: 'cudamem/io',
)

subdir('formats')
