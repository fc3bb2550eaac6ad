# The package `ucx`, as rucx provides it: the targets ucx::ucp, ucx::uct and ucx::ucs.

get_filename_component(_rucx_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

set(UCX_INCLUDE_DIRS "${_rucx_prefix}/include")
# As in UCX's package, this is a directory.
set(UCX_LIBRARIES "${_rucx_prefix}/lib")

foreach(_rucx_name IN ITEMS ucp uct ucs)
  if(NOT TARGET ucx::${_rucx_name})
    add_library(ucx::${_rucx_name} SHARED IMPORTED)
    # All of the code is in libucp.
    set_target_properties(ucx::${_rucx_name} PROPERTIES
      IMPORTED_LOCATION "${_rucx_prefix}/lib/libucp.so.0"
      IMPORTED_SONAME libucp.so.0
      INTERFACE_INCLUDE_DIRECTORIES "${UCX_INCLUDE_DIRS}")
  endif()
endforeach()

unset(_rucx_name)
unset(_rucx_prefix)
