# Linked to the shared library, which shows that the public interface is enough.
foreach(example decoder moe_layer tensor_parallel)
  add_executable(${example} EXCLUDE_FROM_ALL ${example}.c)
  target_link_libraries(${example} PRIVATE megaweave::megaweave m)
endforeach()
