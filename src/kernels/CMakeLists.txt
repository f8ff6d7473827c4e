# Only a set's own file is compiled with its instructions, so one build runs on every CPU of the
# architecture.
set(sets sets/generic.c sets/packed_generic.c)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 sets/avx2.c sets/packed_avx2.c sets/packed_avx2_vnni.c)
  set(avx512 sets/avx512.c sets/packed_avx512.c sets/packed_avx512_vnni.c sets/avx512_bf16.c)
  list(APPEND sets ${avx2} ${avx512})
  set_source_files_properties(${avx2} PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(${avx512} PROPERTIES COMPILE_OPTIONS "-mavx512bw;-mfma;-mf16c")
  # Skylake decodes a loop anew in every turn if its jump touches a 32-byte boundary.
  set(padding -mbranches-within-32B-boundaries)
  if(CMAKE_C_COMPILER_ID STREQUAL GNU)
    set(padding -Wa,${padding})
  endif()
  include(CheckCCompilerFlag)
  check_c_compiler_flag(${padding} MW_CAN_PAD_JUMPS)
  if(MW_CAN_PAD_JUMPS)
    set_property(SOURCE sets/avx512.c sets/packed_avx512.c APPEND PROPERTY COMPILE_OPTIONS ${padding})
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  list(APPEND sets sets/neon.c sets/packed_neon.c sets/packed_neon_dotprod.c sets/packed_neon_i8mm.c)
  set_property(SOURCE sets/packed_neon_dotprod.c PROPERTY COMPILE_OPTIONS -march=armv8.2-a+dotprod)
  set_property(SOURCE sets/packed_neon_i8mm.c PROPERTY COMPILE_OPTIONS -march=armv8.2-a+dotprod+i8mm)
endif()
mw_layer(kernels SOURCES choose.c gemm/gemm.c packed/whole.c ${sets})

# The tiles rely on inlining and constant propagation, so they are optimised in every build type.
# Tracking each of their variables for a debugger would take most of the compile time.
target_compile_options(mw_kernels PRIVATE -O2 $<$<CONFIG:RelWithDebInfo>:-g1>)
if(MW_SANITIZE)
  target_compile_definitions(mw_kernels PRIVATE MW_COMPACT_KERNELS)
  target_compile_options(mw_kernels PRIVATE -O1)
endif()
