cython_args = [
  '--include-dir', meson.project_source_root(),
  '--directive', ','.join([
    'language_level=3',
    'auto_pickle=False',
    'binding=False',
    'cdivision=True',
    'embedsignature=True',
    'embedsignature.format=clinic',
    'freethreading_compatible=True',  # see driver/runtime_lock.pyx
  ]),
]
# `rep stos` is slow to start and to read back, which cost a fifth of a cached allocation.
tuning = meson.get_compiler('cpp').get_supported_arguments(
  '-mmemset-strategy=vector_loop:512:noalign,libcall:-1:noalign',
)
extension = {
  'cython_args': cython_args,
  'cpp_args': ['-fno-plt', '-Wno-unused-function'] + tuning,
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
