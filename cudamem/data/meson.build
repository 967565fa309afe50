foreach name : ['gathering', 'storage']
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/data', kwargs: extension)
endforeach

py.install_sources(
  '__init__.py',
  'columns.py',
  'fields.py',
  'gathering.pyi',
  'loader.py',
  'nesting.py',
  'owners.py',
  'parts.py',
  'pipeline.py',
  'prefetching.py',
  'producer.py',
  'sampling.py',
  'sources.py',
  'storage.pyi',
  subdir: 'cudamem/data',
)
