foreach(name schedules programs sending stages)
  mw_test(${name} test_${name}.c)
  target_link_libraries(test_${name} PRIVATE test_support)
endforeach()
