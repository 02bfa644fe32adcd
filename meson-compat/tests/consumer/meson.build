# A user's project, which takes gpudev from subprojects/gpudev.
project('consumer', 'c')
executable('hello', 'hello.c', dependencies: dependency('gpudev', fallback: 'gpudev'))
