py.install_sources(
  '__init__.py',
  'imports.py',
  'libraries.py',
  'py.typed',
  subdir: '_cudamem_startup',
)
py.install_sources('site/sitecustomize.py', subdir: '_cudamem_startup/site')
py.install_sources('cudamem.pth')
