# Only a set's own file is compiled with its instructions, so one build runs on every CPU of the
# architecture.
set(sets sets/generic.c)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  list(APPEND sets sets/avx2.c sets/avx512.c)
  set_source_files_properties(sets/avx2.c PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(sets/avx512.c PROPERTIES COMPILE_OPTIONS "-mavx512f;-mfma;-mf16c")
  # Skylake decodes a loop anew in every turn if its jump touches a 32-byte boundary.
  set(padding -mbranches-within-32B-boundaries)
  if(CMAKE_C_COMPILER_ID STREQUAL GNU)
    set(padding -Wa,${padding})
  endif()
  include(CheckCCompilerFlag)
  check_c_compiler_flag(${padding} MW_CAN_PAD_JUMPS)
  if(MW_CAN_PAD_JUMPS)
    set_property(SOURCE sets/avx512.c APPEND PROPERTY COMPILE_OPTIONS ${padding})
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  list(APPEND sets sets/neon.c)
endif()
mw_layer(kernels SOURCES choose.c gemm/gemm.c ${sets})

# The tiles rely on inlining and constant propagation, so they are optimised in every build type.
# Tracking each of their variables for a debugger would take most of the compile time.
target_compile_options(mw_kernels PRIVATE -O2 $<$<CONFIG:RelWithDebInfo>:-g1>)
if(MW_SANITIZE)
  target_compile_definitions(mw_kernels PRIVATE MW_COMPACT_KERNELS)
  target_compile_options(mw_kernels PRIVATE -O1)
endif()
