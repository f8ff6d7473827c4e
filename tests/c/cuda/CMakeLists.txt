include(CheckLanguage)
check_language(CXX)
find_package(CUDAToolkit QUIET)
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|aarch64)$")
  mw_skipped_test(cuda "machine: the host form runs on x86-64 and AArch64")
  return()
elseif(NOT CMAKE_CXX_COMPILER OR NOT CUDAToolkit_FOUND)
  mw_skipped_test(cuda "the host form needs a C++ compiler and the CUDA toolkit's headers")
  return()
endif()
enable_language(CXX)
include(builds.cmake)

mw_host_form_source(host_form_test test_host_form.cu)
mw_test(cuda_host_form $<TARGET_OBJECTS:host_form_test>)
target_link_libraries(test_cuda_host_form PRIVATE host_form fake_cuda)
# Naming the functions of a planted race takes seconds.
set_tests_properties(cuda_host_form PROPERTIES ENVIRONMENT TSAN_OPTIONS=symbolize=0)

# It compares the host form, which no sanitizer looks into, so one build is enough.
find_path(CUTLASS_INCLUDE cute/layout.hpp HINTS ENV CUTLASS_DIR PATH_SUFFIXES include)
if(NOT CUTLASS_INCLUDE AND NOT MW_SANITIZE)
  mw_skipped_test(cuda_primitives "needs CUTLASS's headers: see scripts/install-cutlass")
elseif(NOT MW_SANITIZE)
  add_subdirectory(second_source)
endif()

if(NOT TARGET mw_cuda)
  return()
endif()
mw_host_form_source(host_form_kernel ${PROJECT_SOURCE_DIR}/src/ops/cuda.cu)

# The whole library over the fake runtime, for the Python tests. It is never installed.
add_library(megaweave_host_form SHARED)
set_target_properties(megaweave_host_form PROPERTIES LINK_DEPENDS ${exports})
target_link_options(megaweave_host_form PRIVATE "LINKER:--version-script=${exports}")
list(TRANSFORM MW_LAYERS PREPEND mw_ OUTPUT_VARIABLE layers)
target_link_libraries(megaweave_host_form PRIVATE ${layers} ${on_host_form} ${MW_SYSTEM_LIBRARIES})

# The host's side.
foreach(topic streams refusals faults tools)
  mw_cuda_test(${topic} calls/test_${topic}.c)
endforeach()
mw_cuda_test(shortages calls/test_shortages.c HOST_FORM_ONLY)
foreach(function malloc calloc realloc aligned_alloc)
  target_link_options(test_cuda_shortages PRIVATE LINKER:--wrap=${function})
endforeach()

mw_cuda_test(moe_values ../ops/test_moe_values.c)
if(TARGET test_gpu_moe_values)
  add_test(NAME gpu_moe_values_full_grid COMMAND test_gpu_moe_values)
  set_tests_properties(gpu_moe_values_full_grid PROPERTIES LABELS gpu SKIP_RETURN_CODE 77
                       ENVIRONMENT MW_TEST_ALL_WORKERS=1)
endif()
mw_cuda_test(moe_bits ../ops/test_moe_bits.c)
mw_cuda_test(tiles test_tiles.c)
add_dependencies(stress_tests test_cuda_moe_values test_cuda_moe_bits)

if(TARGET mw_cuda_kernel)
  add_test(NAME cuda_machine_code
           COMMAND python3 ${PROJECT_SOURCE_DIR}/scripts/check_tiles.py ${MW_KERNEL_OBJECT}.log
                   ${MW_KERNEL_OBJECT})
elseif(NOT MW_SANITIZE AND CMAKE_C_COMPILER_ID STREQUAL GNU)
  mw_skipped_test(cuda_machine_code "needs a working nvcc")
endif()

mw_label_emulated("^cuda_")
