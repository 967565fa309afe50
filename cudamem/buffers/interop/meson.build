foreach name : ['array_interface', 'dlpack', 'foreign']
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/buffers/interop', kwargs: extension)
endforeach

py.install_sources(
  '__init__.py',
  'foreign.pyi',
  'tensors.py',
  subdir: 'cudamem/buffers/interop',
)
