foreach name : ['arrays', 'descriptors']
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/io', kwargs: extension)
endforeach

py.install_sources(
  '__init__.py',
  'arrays.pyi',
  'atomic.py',
  'casting.py',
  'contents.py',
  'dcp_reader.py',
  'descriptors.pyi',
  'gpu_views.py',
  'loading.py',
  'matching.py',
  'new_arrays.py',
  'outputs.py',
  'paths.py',
  'reading.py',
  'saving.py',
  'shards.py',
  'strides.py',
  'targets.py',
  'trees.py',
  subdir: 'cudamem/io',
)

subdir('formats')
