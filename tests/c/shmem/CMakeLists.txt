add_library(test_layouts STATIC layouts.c)
target_link_libraries(test_layouts PUBLIC test_support)

foreach(name access failures heap)
  mw_test(shmem_${name} test_${name}.c)
  target_link_libraries(test_shmem_${name} PRIVATE test_layouts)
endforeach()
