# Defines megaweave::megaweave, the shared library, and megaweave::megaweave_static.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include("${CMAKE_CURRENT_LIST_DIR}/megaweave-targets.cmake")
