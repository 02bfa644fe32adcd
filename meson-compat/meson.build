project('gpudev', 'c',
        version: '0.1.0',
        license: 'MIT OR Apache-2.0',
        meson_version: '>= 0.61',
        default_options: ['buildtype=release', 'warning_level=2'])

pkgconfig = import('pkgconfig')
cc = meson.get_compiler('c')
find_program('cargo')

# A subproject is often a link to this directory.
checkout = run_command('realpath', meson.current_source_dir() / '..', check: true).stdout().strip()

headers = []
foreach path : ['ffi/include/gpudev.h', 'ffi/include/gpudev_mbuf.h', 'ffi/include/gpudev_mbuf_pool.h',
                'kernel/include/gpudev_function.cuh']
  headers += custom_target(output: path.split('/')[-1],
                           command: ['cp', '--update', checkout / path, '@OUTPUT@'],
                           build_always_stale: true,
                           install: true,
                           install_dir: get_option('includedir'))
endforeach

object = custom_target(output: 'gpudev.o',
                       depfile: 'gpudev.d',
                       depends: headers,
                       command: [files('cargo-object.sh'), checkout, get_option('cargo_profile'),
                                 meson.current_build_dir() / 'cargo', '@OUTPUT@', '@DEPFILE@'],
                       console: true)

system = [dependency('threads'), cc.find_library('dl'), cc.find_library('m')]
# The library's threads and thread-local destructors outlive a dlclose().
libgpudev = both_libraries('gpudev', object,
                           dependencies: system,
                           link_args: '-Wl,-z,nodelete',
                           version: meson.project_version(),
                           install: true)
pkgconfig.generate(libgpudev, description: 'A GPU memory driver for packet processing')

gpudev_dep = declare_dependency(
  link_with: (get_option('default_library') == 'static' ? libgpudev.get_static_lib()
                                                        : libgpudev.get_shared_lib()),
  include_directories: '.',
  sources: headers)
meson.override_dependency('gpudev', gpudev_dep)

if get_option('dpdk_source') != ''
  subdir('driver')
endif
