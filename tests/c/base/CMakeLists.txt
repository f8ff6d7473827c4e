mw_test(base_eventcount test_eventcount.c)
mw_test(base_environment test_environment.c)
mw_test(base_error test_error.c)
mw_test(base_memory test_memory.c)
