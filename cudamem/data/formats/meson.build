py.extension_module('arrays', 'arrays.pyx', subdir: 'cudamem/data/formats', kwargs: extension)

py.install_sources(
  '__init__.py', 'arrays.pyi', 'atomic.py', 'catalog.py', 'containers.py', 'contents.py',
  'files.py', 'folders.py', 'llmc.py', 'megatron.py', 'npy.py', 'parts.py', 'paths.py',
  'safetensors.py', 'sniff.py', 'suffixes.py', 'text.py',
  subdir: 'cudamem/data/formats',
)
