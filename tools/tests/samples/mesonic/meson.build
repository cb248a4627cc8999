project('mesonic', 'cpp', 'cuda')

python = import('python').find_installation(pure: false)
python.extension_module('_core', 'core.cu', subdir: 'mesonic', install: true)
python.install_sources('mesonic/__init__.py', subdir: 'mesonic')
