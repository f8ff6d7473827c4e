# The runtime's workers once more, on simulated cores. A program that links both libraries gets them
# in place of the static library's.
set(runtime ${PROJECT_SOURCE_DIR}/src/runtime)
add_library(replay_runtime OBJECT ${runtime}/pool.c ${runtime}/cpu_scheduler.c ${runtime}/worker.c
            ${PROJECT_SOURCE_DIR}/src/base/thread.c)
target_compile_options(replay_runtime PRIVATE -include ${CMAKE_CURRENT_SOURCE_DIR}/hooks.h)
target_include_directories(replay_runtime PUBLIC ..)

add_library(replay_cores OBJECT cores.c replay.c)
target_include_directories(replay_cores PUBLIC ..)

if(MW_BENCH)
  add_executable(bench_replay costs.c main.c step.c subjects.c)
  target_link_libraries(bench_replay PRIVATE replay_runtime replay_cores megaweave_static)
endif()
