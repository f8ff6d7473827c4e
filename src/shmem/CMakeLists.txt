mw_layer(shmem SOURCES access.c blame.c collectives.c deadline.c group.c health.c open.c process.c
  step.c
  bootstrap/address.c bootstrap/admission.c bootstrap/ancestors.c bootstrap/bootstrap.c
  bootstrap/exit_statuses.c bootstrap/id.c bootstrap/job.c bootstrap/launcher.c bootstrap/siphash.c
  bootstrap/socket.c
  heap/blocks.c heap/segment.c heap/vacancy.c
  transport/connections.c transport/local.c transport/progress.c transport/receive.c
  transport/remote.c transport/stream.c transport/ucx.c
  cann/vendor.c)

# A library with CANN SHMEM's interface that exports what the version script `exports` names. It has
# a private copy of the layer, and stays loaded because that adds handlers for fork and exit.
function(mw_compat_library name exports)
  add_library(${name} SHARED $<TARGET_OBJECTS:mw_compat>)
  target_link_libraries(${name} PRIVATE megaweave_static)
  target_link_options(${name} PRIVATE "LINKER:--version-script=${exports}" "LINKER:-z,nodelete")
  set_target_properties(${name} PROPERTIES LINK_DEPENDS ${exports} LINKER_LANGUAGE C
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/compat)
endfunction()

add_library(mw_compat OBJECT cann/libshmem.c)
mw_compat_library(shmem ${CMAKE_CURRENT_SOURCE_DIR}/cann/exports.map)
install(TARGETS shmem LIBRARY DESTINATION lib/megaweave/compat)
