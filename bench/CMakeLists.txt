find_package(OpenMP COMPONENTS C)
if(NOT OpenMP_C_FOUND)
  message(WARNING "This compiler has no OpenMP, so the layer's benchmarks are not built.")
  return()
endif()

# run.py loads this.
add_library(bench_floor SHARED floor.c)
target_link_libraries(bench_floor PRIVATE OpenMP::OpenMP_C)

add_executable(bench_kernels kernels.c)
target_link_libraries(bench_kernels PRIVATE bench_floor megaweave_static OpenMP::OpenMP_C)

foreach(name launch overlap)
  add_executable(bench_${name} ${name}.c)
  target_link_libraries(bench_${name} PRIVATE megaweave_static OpenMP::OpenMP_C)
endforeach()
