set(cases activations.c blends.c outers.c packed.c products.c rows.c values.c)
add_library(kernel_cases OBJECT ${cases})
mw_test(kernels run_native.c $<TARGET_OBJECTS:kernel_cases>)
mw_test(kernels_choice choice.c)

# The rest emulates other CPUs on x86-64. Sanitizers do not run under QEMU, and the body that they
# would check is the same.
if(MW_SANITIZE OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  return()
endif()

find_path(SIMDE_INCLUDE simde/x86/avx512.h)
if(SIMDE_INCLUDE)
  mw_test(kernels_avx512_emulated run_native.c avx512_emulated.c $<TARGET_OBJECTS:kernel_cases>)
  target_include_directories(test_kernels_avx512_emulated SYSTEM PRIVATE ${SIMDE_INCLUDE})
  target_compile_definitions(test_kernels_avx512_emulated PRIVATE MW_EMULATED_INTRINSICS
                                                                  MW_COMPACT_KERNELS)
  target_compile_options(test_kernels_avx512_emulated PRIVATE -O1 -g1 -Wno-psabi)
else()
  mw_skipped_test(kernels_avx512_emulated "needs SIMDe")
endif()

# The library as built here must choose what an older CPU can run.
find_program(QEMU_X86_64 qemu-x86_64)
if(QEMU_X86_64)
  add_executable(kernels_under_qemu run_emulated.c $<TARGET_OBJECTS:kernel_cases>)
  target_link_libraries(kernels_under_qemu PRIVATE megaweave_static)
  foreach(cpu qemu64 SandyBridge)
    add_test(NAME kernels_on_${cpu}
             COMMAND ${QEMU_X86_64} -cpu ${cpu} $<TARGET_FILE:kernels_under_qemu> generic brief)
    set_tests_properties(kernels_on_${cpu} PROPERTIES ENVIRONMENT MEGAWEAVE_ISA=)
  endforeach()
else()
  mw_skipped_test(kernels_on_older_cpus "needs qemu-user")
endif()

find_program(QEMU_AARCH64 qemu-aarch64)
find_program(AARCH64_CC aarch64-linux-gnu-gcc)
if(QEMU_AARCH64 AND AARCH64_CC)
  set(src ${PROJECT_SOURCE_DIR}/src)
  set(objects)
  list(TRANSFORM cases PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
  file(GLOB sets ${src}/kernels/sets/*generic.c ${src}/kernels/sets/*neon*.c)
  set(options_packed_generic -O1 -DMW_COMPACT_KERNELS)
  set(options_packed_neon ${options_packed_generic})
  set(options_packed_neon_dotprod ${options_packed_generic} -march=armv8.2-a+dotprod)
  set(options_packed_neon_i8mm -march=armv8.2-a+dotprod+i8mm)
  foreach(source ${cases} ${CMAKE_CURRENT_SOURCE_DIR}/run_emulated.c ${src}/base/environment.c
                 ${src}/base/error.c ${src}/formats/format.c ${src}/formats/weight.c
                 ${src}/kernels/choose.c ${sets})
    get_filename_component(name ${source} NAME_WE)
    set(object ${CMAKE_CURRENT_BINARY_DIR}/arm64_${name}.o)
    add_custom_command(
      OUTPUT ${object}
      COMMAND ${CMAKE_C_COMPILER_LAUNCHER} ${AARCH64_CC} -std=gnu11 -O2 -Wall -Wextra
              -Wno-missing-field-initializers -ffp-contract=off -D_GNU_SOURCE -I${PROJECT_SOURCE_DIR}/include -I${src}
              ${options_${name}} -MD -MF ${object}.d -c ${source} -o ${object}
      DEPENDS ${source}
      DEPFILE ${object}.d
      VERBATIM)
    list(APPEND objects ${object})
  endforeach()
  set(program ${CMAKE_CURRENT_BINARY_DIR}/kernels_arm64)
  add_custom_command(OUTPUT ${program} DEPENDS ${objects} VERBATIM
                     COMMAND ${AARCH64_CC} -static ${objects} -lm -pthread -o ${program})
  add_custom_target(test_kernels_neon_emulated ALL DEPENDS ${program})
  set(names neon neon_dotprod neon_i8mm)
  set(cpus cortex-a72 neoverse-n1 max)
  foreach(name cpu IN ZIP_LISTS names cpus)
    add_test(NAME kernels_${name}_emulated COMMAND ${QEMU_AARCH64} -cpu ${cpu} ${program} ${name})
    set_tests_properties(kernels_${name}_emulated PROPERTIES ENVIRONMENT MEGAWEAVE_ISA=)
  endforeach()
else()
  mw_skipped_test(kernels_neon_emulated "needs qemu-user and gcc-aarch64-linux-gnu")
endif()

mw_label_emulated("_emulated$|^kernels_on_")
