foreach name : ['delivery', 'descriptors', 'gathering', 'storage']
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/data', kwargs: extension)
  py.install_sources(name + '.pyi', subdir: 'cudamem/data')
endforeach

py.install_sources(
  '__init__.py',
  'checkpoints.py',
  'columns.py',
  'fields.py',
  'loader.py',
  'nesting.py',
  'outputs.py',
  'pipeline.py',
  'prefetching.py',
  'producer.py',
  'sampling.py',
  'sources.py',
  subdir: 'cudamem/data',
)

subdir('formats')
