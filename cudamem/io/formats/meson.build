py.install_sources(
  '__init__.py',
  'catalog.py',
  'containers.py',
  'files.py',
  'folders.py',
  'llmc.py',
  'megatron.py',
  'npy.py',
  'safetensors.py',
  'sniff.py',
  'text.py',
  subdir: 'cudamem/io/formats',
)
