foreach name : [
  'allocation',
  'arena',
  'blocks',
  'driver_pools',
  'observers',
  'pages',
  'remapping',
  'slabs',
  'trimming',
]
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/memory/allocator', kwargs: extension)
endforeach

py.install_sources(
  '__init__.py',
  subdir: 'cudamem/memory/allocator',
)
