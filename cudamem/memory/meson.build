foreach name : [
  'debugger',
  'default_pool',
  'driver_pool',
  'peers',
  'pinned',
  'pool',
  'pool_base',
  'pool_scope',
  'reclaim',
  'resource',
  'shared_pools',
  'sleep',
  'unpooled',
]
  py.extension_module(name, name + '.pyx', subdir: 'cudamem/memory', kwargs: extension)
endforeach

py.install_sources(
  '__init__.py',
  'access.py',
  'debugger.pyi',
  'default_pool.pyi',
  'driver_pool.pyi',
  'enums.py',
  'pinned.pyi',
  'pool.pyi',
  'pool_base.pyi',
  'pool_scope.pyi',
  'reclaim.pyi',
  'recording.py',
  'resource.pyi',
  'sleep.pyi',
  'stats.py',
  'trace.py',
  'transports.py',
  'use_pool.py',
  subdir: 'cudamem/memory',
)

subdir('allocator')
