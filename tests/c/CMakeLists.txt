find_library(CMOCKA_LIBRARY cmocka REQUIRED)
find_path(CMOCKA_INCLUDE cmocka.h REQUIRED)

# One cmocka program. It links the static library, so it may call internal functions.
function(mw_test name)
  add_executable(test_${name} ${ARGN})
  target_include_directories(test_${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests/c ${CMOCKA_INCLUDE})
  target_link_libraries(test_${name} PRIVATE megaweave_static ${CMOCKA_LIBRARY})
  add_test(NAME ${name} COMMAND test_${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 900)
endfunction()

# Stands in for a test that cannot be built here, so that its absence is seen. CI accepts it only if
# the reason begins with "machine:".
function(mw_skipped_test name reason)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "${reason}")
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION ".")
endfunction()

# Leaves this folder's tests whose names match to `make test-emulated`.
function(mw_label_emulated pattern)
  get_directory_property(names TESTS)
  list(FILTER names INCLUDE REGEX ${pattern})
  set_property(TEST ${names} APPEND PROPERTY LABELS emulated)
endfunction()

add_subdirectory(support)
foreach(layer ${MW_LAYERS})
  add_subdirectory(${layer})
endforeach()
add_subdirectory(stress)
add_subdirectory(cuda)
