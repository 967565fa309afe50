py.install_sources(
  '__init__.py',
  'demo.py',
  'info.py',
  'main.py',
  'pictures.py',
  'plot.py',
  'run.py',
  'trace_numbers.py',
  'trace_reader.py',
  subdir: 'cudamem/cli',
)
