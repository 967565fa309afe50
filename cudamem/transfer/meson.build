foreach name : [
  'casts', 'direct_reads', 'file_reads', 'file_writes', 'files', 'pipelined', 'pitched', 'route',
  'staging', 'stream_ordered', 'strided',
]
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/transfer', kwargs: extension)
endforeach

py.install_sources(
  '__init__.py',
  'casts.pyi',
  'strided.pyi',
  subdir: 'cudamem/transfer',
)
