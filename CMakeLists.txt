cmake_minimum_required(VERSION 3.21)
file(STRINGS include/megaweave/version.h version REGEX "define MW_VERSION ")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(megaweave VERSION ${version} LANGUAGES C)

option(MW_TESTS "Build the C tests, which need cmocka" OFF)
option(MW_BENCH "Build the benchmarks" OFF)
option(MW_WERROR "Treat warnings as errors" OFF)
set(MW_CUDA OFF CACHE STRING "Build libmegaweave_cuda: ON, OFF, or AUTO for where nvcc can")
set(MW_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")

if(NOT CMAKE_BUILD_TYPE AND CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
find_package(Threads REQUIRED)
include(GNUInstallDirs)

# Contraction is off because a compiler could fuse a loop's body and not its tail, and the bits of a
# result would then depend on where a tile ends. Fields are left out on purpose: zero is the default.
add_compile_options(-Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla
                    -Wno-missing-field-initializers -ffp-contract=off
                    $<$<BOOL:${MW_WERROR}>:-Werror>)
add_compile_definitions(_GNU_SOURCE)
include_directories(include src)
if(MW_SANITIZE)
  # GCC warns of each fence, since ThreadSanitizer does not model them.
  add_compile_options(-fsanitize=${MW_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer
                      -O1 $<$<C_COMPILER_ID:GNU>:-Wno-tsan>)
  add_link_options(-fsanitize=${MW_SANITIZE})
endif()
set(MW_SYSTEM_LIBRARIES Threads::Threads m ${CMAKE_DL_LIBS})

add_library(megaweave SHARED)
add_library(megaweave_static STATIC)
set_target_properties(megaweave PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
set_target_properties(megaweave_static PROPERTIES OUTPUT_NAME megaweave)
target_link_libraries(megaweave PRIVATE ${MW_SYSTEM_LIBRARIES})
target_link_libraries(megaweave_static PUBLIC ${MW_SYSTEM_LIBRARIES})
set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
target_link_options(megaweave PRIVATE "LINKER:--version-script=${exports}")
set_target_properties(megaweave PROPERTIES LINK_DEPENDS ${exports})
# A project that adds this one as a subdirectory uses the same names as one that finds it installed.
foreach(library megaweave megaweave_static)
  add_library(megaweave::${library} ALIAS ${library})
  target_include_directories(${library} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
endforeach()

# A layer of src/ is compiled once, as the target mw_<name>, for both libraries.
function(mw_layer name)
  cmake_parse_arguments(layer "" "" "SOURCES" ${ARGN})
  add_library(mw_${name} OBJECT ${layer_SOURCES})
  target_sources(megaweave PRIVATE $<TARGET_OBJECTS:mw_${name}>)
  target_sources(megaweave_static PRIVATE $<TARGET_OBJECTS:mw_${name}>)
endfunction()

set(MW_LAYERS base formats kernels shmem graph runtime diagnostics ops)
foreach(layer ${MW_LAYERS})
  add_subdirectory(src/${layer})
endforeach()
if(MW_SANITIZE)
  # Instrumented at their usual -O2, the tiles take several times as long to compile.
  target_compile_options(mw_kernels PRIVATE -O1)
endif()
add_subdirectory(src/cuda)
add_subdirectory(tools)
add_subdirectory(examples)
include(cmake/install.cmake)
include(cmake/python.cmake)

if(MW_TESTS OR MW_BENCH)
  add_subdirectory(bench/replay)
endif()
if(MW_TESTS)
  enable_testing()
  add_subdirectory(tests/c)
endif()
if(MW_BENCH)
  add_subdirectory(bench)
endif()
