mw_layer(shmem SOURCES access.c address.c admission.c ancestors.c job.c
         blame.c blocks.c collectives.c connections.c group.c
         health.c id.c launcher.c local.c open.c patience.c process.c progress.c receive.c remote.c
         roll.c segment.c siphash.c socket.c star.c step.c stream.c ucx.c vacancy.c vendor.c)

# A library with CANN SHMEM's interface that exports what the version script `exports` names. It has
# a private copy of the layer, and stays loaded because that adds handlers for fork and exit.
function(mw_compat_library name exports)
  add_library(${name} SHARED $<TARGET_OBJECTS:mw_compat>)
  target_link_libraries(${name} PRIVATE megaweave_static)
  target_link_options(${name} PRIVATE "LINKER:--version-script=${exports}" "LINKER:-z,nodelete")
  set_target_properties(${name} PROPERTIES LINK_DEPENDS ${exports} LINKER_LANGUAGE C
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/compat)
endfunction()

add_library(mw_compat OBJECT compat/libshmem.c)
mw_compat_library(shmem ${CMAKE_CURRENT_SOURCE_DIR}/compat/exports.map)
install(TARGETS shmem LIBRARY DESTINATION lib/megaweave/compat)
