foreach name : ['best_fit', 'collating', 'gathering', 'orders', 'readers', 'storage']
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/data', kwargs: extension)
  py.install_sources(name + '.pyi', subdir: 'cudamem/data')
endforeach

py.install_sources(
  '__init__.py',
  'base.py',
  'boundaries.py',
  'columns.py',
  'documents.py',
  'fields.py',
  'forms.py',
  'loader.py',
  'mixing.py',
  'nesting.py',
  'opening.py',
  'ordering.py',
  'owners.py',
  'packing.py',
  'parts.py',
  'pipeline.py',
  'prefetching.py',
  'producer.py',
  'reading.py',
  'sampling.py',
  'sources.py',
  'tables.py',
  'trials.py',
  subdir: 'cudamem/data',
)
