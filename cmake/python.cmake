# The Python package's part of the build: the target `native` puts the library and its manifest in
# one folder, and the component `python` installs that as megaweave/_native.
file(STRINGS ${PROJECT_SOURCE_DIR}/include/megaweave/version.h interface_version
     REGEX "define MW_INTERFACE_VERSION ")
string(REGEX MATCH "[0-9]+" interface_version "${interface_version}")
set(native ${PROJECT_BINARY_DIR}/_native)

add_custom_command(
  OUTPUT ${native}/manifest.json ${native}/libmegaweave.so
  COMMAND ${CMAKE_COMMAND} -E make_directory ${native}
  COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:megaweave> ${native}/libmegaweave.so
  COMMAND ${CMAKE_COMMAND} -DFOLDER=${native} -DLIBRARY=libmegaweave.so
          -DSONAME=$<TARGET_SONAME_FILE_NAME:megaweave> -DVERSION=${PROJECT_VERSION}
          -DINTERFACE_VERSION=${interface_version} -DARCHITECTURE=${CMAKE_SYSTEM_PROCESSOR}
          -P ${CMAKE_CURRENT_LIST_DIR}/write_manifest.cmake
  DEPENDS megaweave ${CMAKE_CURRENT_LIST_DIR}/write_manifest.cmake
          ${CMAKE_CURRENT_LIST_DIR}/manifest.json.in
  COMMENT "Writing the native library's manifest"
  VERBATIM)
add_custom_target(native DEPENDS ${native}/manifest.json)

install(FILES ${native}/manifest.json DESTINATION megaweave/_native
        COMPONENT python EXCLUDE_FROM_ALL)
install(PROGRAMS ${native}/libmegaweave.so DESTINATION megaweave/_native
        COMPONENT python EXCLUDE_FROM_ALL)
