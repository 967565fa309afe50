foreach name : ['arrays', 'descriptors', 'writing']
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/io', kwargs: extension)
endforeach

py.install_sources(
  '__init__.py',
  'aliases.py',
  'arrays.pyi',
  'atomic.py',
  'background.py',
  'casting.py',
  'contents.py',
  'dcp_reader.py',
  'dcp_staging.py',
  'dcp_writer.py',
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
  'snapshots.py',
  'strides.py',
  'targets.py',
  'trees.py',
  'writing.pyi',
  subdir: 'cudamem/io',
)

subdir('formats')
