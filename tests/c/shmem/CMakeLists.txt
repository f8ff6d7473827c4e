add_library(test_layouts STATIC layouts.c)
target_link_libraries(test_layouts PUBLIC test_support)

foreach(name access bootstrap compat failures handshake heap layer silence vendor wire)
  mw_test(shmem_${name} test_${name}.c)
  target_link_libraries(test_shmem_${name} PRIVATE test_layouts)
endforeach()

set_target_properties(test_shmem_handshake PROPERTIES ENABLE_EXPORTS ON)

foreach(version 1.16 1.17 1.22)
  find_path(UCX_${version} libucp.so.0 HINTS ENV MW_UCX_VERSIONS PATH_SUFFIXES ${version} NO_DEFAULT_PATH)
  if(UCX_${version})
    add_test(NAME shmem_ucx_${version} COMMAND test_shmem_handshake "UCX ${version}.")
    set_tests_properties(shmem_ucx_${version} PROPERTIES ENVIRONMENT LD_LIBRARY_PATH=${UCX_${version}})
  else()
    mw_skipped_test(shmem_ucx_${version} "needs UCX ${version}: see scripts/install-ucx")
  endif()
endforeach()

mw_test(shmem_cores test_cores.c)

find_path(UCX_INCLUDE ucp/api/ucp.h)
if(UCX_INCLUDE)
  mw_test(shmem_ucx_abi test_ucx_abi.c)
  target_include_directories(test_shmem_ucx_abi SYSTEM PRIVATE ${UCX_INCLUDE})
else()
  mw_skipped_test(shmem_ucx_abi "needs libucx-dev")
endif()

target_link_libraries(test_shmem_compat PRIVATE shmem)
target_compile_definitions(test_shmem_compat PRIVATE MEGAWEAVE_LIBRARY="$<TARGET_FILE:megaweave>")
add_dependencies(test_shmem_compat megaweave)

# libshmem_<name>.so exports only the symbols that follow.
function(compat_variant name)
  set(exports ${CMAKE_CURRENT_BINARY_DIR}/${name}.map)
  file(CONFIGURE OUTPUT ${exports} CONTENT "{ global: ${ARGN}; local: *; };\n")
  mw_compat_library(shmem_${name} ${exports})
  add_dependencies(test_shmem_vendor shmem_${name})
endfunction()

compat_variant(current aclshmem*)
compat_variant(legacy shmem_*)
compat_variant(blend aclshmemx_*uniqueid* aclshmemx_init_attr shmem_*tls shmem_malloc shmem_free
               shmem_ptr)
compat_variant(no_ptr aclshmemx_* aclshmem_malloc aclshmem_free)
compat_variant(no_init aclshmemx_*uniqueid* shmem_*)

add_library(odd_vendor SHARED odd_vendor.c)
set_target_properties(odd_vendor PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/compat)
target_compile_definitions(test_shmem_vendor PRIVATE COMPAT_FOLDER="${PROJECT_BINARY_DIR}/compat")
add_dependencies(test_shmem_vendor shmem odd_vendor)
