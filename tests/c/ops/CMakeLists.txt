add_library(test_moe_support STATIC cases.c scene.c trap.c)
target_link_libraries(test_moe_support PUBLIC test_support)

foreach(topic values bits arguments peers overlap workspace memory shrinking waves)
  mw_test(moe_${topic} test_moe_${topic}.c)
  target_link_libraries(test_moe_${topic} PRIVATE test_moe_support)
endforeach()

foreach(function malloc calloc realloc aligned_alloc mmap)
  target_link_options(test_moe_memory PRIVATE LINKER:--wrap=${function})
endforeach()

# The same cases on the portable kernels, and with each tile held to the regions that it declares.
function(mw_moe_test_again topic variant environment)
  add_test(NAME moe_${topic}_${variant} COMMAND test_moe_${topic})
  set_tests_properties(moe_${topic}_${variant} PROPERTIES ENVIRONMENT ${environment} TIMEOUT 900)
endfunction()
mw_moe_test_again(values generic MEGAWEAVE_ISA=generic)
mw_moe_test_again(bits generic MEGAWEAVE_ISA=generic)
mw_moe_test_again(values checked MEGAWEAVE_CHECK=1)

mw_test(mhc mhc/reference.c mhc/test_mhc.c)
target_link_libraries(test_mhc PRIVATE test_support)
mw_test(block test_block.c)
target_link_libraries(test_block PRIVATE test_support)

mw_test(adapters test_adapters.c)
target_link_libraries(test_adapters PRIVATE test_support)

foreach(topic layers slices)
  mw_test(${topic} test_${topic}.c)
  target_link_libraries(test_${topic} PRIVATE test_layouts)
endforeach()

mw_test(moe_scaling test_moe_scaling.c)
target_link_libraries(test_moe_scaling PRIVATE replay_runtime replay_cores)

mw_test(decoder test_decoder.c)
add_test(NAME decoder_generic COMMAND test_decoder)
set_tests_properties(decoder_generic PROPERTIES ENVIRONMENT MEGAWEAVE_ISA=generic)
add_executable(test_decoder_example ${PROJECT_SOURCE_DIR}/examples/decoder.c)
target_link_libraries(test_decoder_example PRIVATE megaweave_static)
add_test(NAME decoder_example COMMAND mwrun -n 3 $<TARGET_FILE:test_decoder_example>)
set_tests_properties(decoder_example PROPERTIES ENVIRONMENT MEGAWEAVE_CHECK=1)
