# A user's project, which finds the installed gpudev.
cmake_minimum_required(VERSION 3.16)
project(consumer C)
find_package(PkgConfig REQUIRED)
pkg_check_modules(GPUDEV REQUIRED IMPORTED_TARGET gpudev)
add_executable(hello hello.c)
target_link_libraries(hello PkgConfig::GPUDEV)
