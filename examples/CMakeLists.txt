# Linked to the shared library, which shows that the public interface is enough.
add_executable(moe_layer EXCLUDE_FROM_ALL moe_layer.c)
target_link_libraries(moe_layer PRIVATE megaweave::megaweave m)
