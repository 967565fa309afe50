py.extension_module('arrays', 'arrays.pyx', subdir: 'cudamem/data/formats', kwargs: extension)

py.install_sources(
  '__init__.py', 'arrays.pyi', 'atomic.py', 'catalog.py', 'containers.py', 'contents.py',
  'files.py', 'folders.py', 'llmc.py', 'megatron.py', 'npy.py', 'parts.py', 'paths.py',
  'owners.py', 'safetensors.py', 'sniff.py', 'text.py',
  subdir: 'cudamem/data/formats',
)
