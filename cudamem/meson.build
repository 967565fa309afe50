cython_args = [
  '--include-dir', meson.project_source_root(),
  '--directive', ','.join([
    'language_level=3',
    'auto_pickle=False',
    'binding=False',
    'cdivision=True',
    'embedsignature=True',
    'embedsignature.format=clinic',
  ]),
]
extension = {
  'cython_args': cython_args,
  'cpp_args': ['-fno-plt', '-Wno-unused-function'],
  'dependencies': [dependency('threads'), dependency('dl')],
  'include_directories': [cuda_inc, numpy_inc, include_directories('include', '../include')],
  'install': true,
}

foreach folder : [
  'driver', 'runtime', 'transfer', 'memory', 'buffers', 'ipc', 'kernels', 'adapters', 'io', 'data',
  'sim', 'testing', 'cli',
]
  subdir(folder)
endforeach

py.install_sources('__init__.py', '__main__.py', 'capi.pxd', 'py.typed', subdir: 'cudamem')
py.install_sources('include/cudamem.h', subdir: 'cudamem/include')
