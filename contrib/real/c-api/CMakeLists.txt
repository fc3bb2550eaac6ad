cmake_minimum_required(VERSION 3.19)
# A version that is refused then ends the run before the compiler is tried.
project(version NONE)
find_package(ucx ${WANTED} REQUIRED)
enable_language(C)
add_executable(version version.c)
target_link_libraries(version ucx::ucp ucx::uct ucx::ucs)
