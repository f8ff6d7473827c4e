# Each folder is a node, and adds all that it holds.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.c)
mw_layer(ops SOURCES ${sources})
