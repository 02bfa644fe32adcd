dpdk = dependency('libdpdk')
source = get_option('dpdk_source')
fs = import('fs')
if not fs.is_absolute(source) or not fs.is_file(source / 'lib/gpudev/gpudev_driver.h')
  error('dpdk_source must be the absolute path of a DPDK source tree, and @0@ is not'.format(source))
endif

source_version = run_command('cat', source / 'VERSION', check: true).stdout().strip()
if source_version.substring(0, 5) != dpdk.version().substring(0, 5)
  error('dpdk_source holds DPDK @0@, but pkg-config finds @1@'.format(source_version, dpdk.version()))
endif

# DPDK installs no driver headers. Its installed headers come first, and the source fills the gaps.
driver_args = ['-D_GNU_SOURCE', '-DALLOW_EXPERIMENTAL_API', '-DALLOW_INTERNAL_API']
foreach directory : ['lib/eal/include', 'lib/gpudev', 'drivers/bus/pci', 'drivers/bus/vdev']
  driver_args += '-idirafter' + source / directory
endforeach
driver_sources = [files('add_child.c', 'ops.c', 'probe.c'), headers]
dpdk_libdir = dpdk.get_variable(pkgconfig: 'libdir')

shared_library('rte_gpu_rs', driver_sources,
               c_args: driver_args,
               include_directories: '..',
               dependencies: [dpdk, system,
                              cc.find_library('rte_bus_pci', dirs: dpdk_libdir),
                              cc.find_library('rte_bus_vdev', dirs: dpdk_libdir)],
               link_with: libgpudev.get_shared_lib(),
               gnu_symbol_visibility: 'hidden',
               install_rpath: '$ORIGIN',
               install: true)

static_library('rte_gpu_rs', driver_sources,
               c_args: driver_args + '-DGPU_RS_STATIC',
               include_directories: '..',
               dependencies: dpdk.partial_dependency(compile_args: true, includes: true),
               install: true)

# Nothing refers to a driver, so a static link must be told to keep it.
pkgconfig.generate(name: 'rte_gpu_rs',
                   description: 'The gpudev driver, for a statically linked DPDK program',
                   libraries: ['-L${libdir}',
                               '-Wl,--whole-archive,-l:librte_gpu_rs.a,--no-whole-archive',
                               '-Wl,--wrap=rte_gpu_add_child', '-l:libgpudev.a',
                               '-pthread', '-ldl', '-lm'])
