shared_module(
  'cuda_sim',
  files(
    'capture.cpp',
    'contexts.cpp',
    'control.cpp',
    'copies.cpp',
    'devices.cpp',
    'entry.cpp',
    'errors.cpp',
    'events.cpp',
    'graphs.cpp',
    'memory.cpp',
    'pointers.cpp',
    'queue.cpp',
    'races.cpp',
    'streams.cpp',
    'vmm.cpp',
  ),
  include_directories: cuda_inc,
  dependencies: dependency('threads'),
  gnu_symbol_visibility: 'inlineshidden',
  # Our own functions must win over those of a real libcuda in the same process, and threads that
  # end call back into this library, so it is never unloaded.
  link_args: ['-Wl,-Bsymbolic', '-Wl,-z,nodelete'],
  # The time goes into memcpy, so more optimisation would only slow the build.
  override_options: ['cpp_std=c++17', 'optimization=1'],
  install: true,
  install_dir: py.get_install_dir(pure: false) / 'cudamem' / 'sim',
)
