project(
  'cudamem', 'cpp', 'cython',
  version: run_command(
    'sed', '-n', 's/^__version__ = "\\(.*\\)"/\\1/p', 'cudamem/__init__.py', check: true,
  ).stdout().strip(),
  meson_version: '>=1.3',
  default_options: ['cpp_std=c++17', 'cython_language=cpp', 'optimization=3'],
)

py = import('python').find_installation(pure: false)

# cuda.h comes from NVIDIA's runtime wheel, a build requirement.
cuda_header = run_command(
  py, '-c',
  'from importlib.metadata import files; print(next(f.locate().parent for f in files("nvidia-cuda-runtime") if f.name == "cuda.h"))',
  check: true,
).stdout().strip()
cuda_inc = include_directories(cuda_header, is_system: true)
numpy_header = run_command(py, '-c', 'import numpy; print(numpy.get_include())', check: true)
numpy_inc = include_directories(numpy_header.stdout().strip(), is_system: true)

# meson-python never runs `meson install`, which is what would strip.
if get_option('strip')
  add_project_link_arguments('-s', language: 'cpp')
endif

subdir('cudamem')
subdir('_cudamem_startup')
